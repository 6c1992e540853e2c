#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "calibration/fit/least_squares.hpp"
#include "calibration/measured_runs.hpp"
#include "cost/error_range.hpp"
#include "program/program.hpp"

namespace tp_plan {

class ServedRun;

/// A physical parameter that can be fitted to whole runs.
struct RunKnob {
  enum class Kind : std::uint8_t { Coefficient, Sustained, NodeLinks, Network };

  Kind kind{};
  std::string owner{};  // The target or a part of its file, the GPU, or the kind of network.
  Coefficient coefficient{};

  friend auto operator<=>(const RunKnob&, const RunKnob&) = default;
};

/// Ties a run to a knob. The run's cluster was built with the knob at the value `base`.
struct KnobUse {
  int unknown = 0;
  double base = 1;
};

/// The least-squares problem of predicting measured runs, as a function of the knobs. Time and
/// memory are fitted separately, each with knobs of its own.
class RunProblem {
 public:
  /// The weights of a run's errors.
  struct Weights {
    double time = 0;
    double memory = 0;
    double verdict = 0;  // The weight of predicting whether the run fits in memory.
  };

  void add_run(RunCase run, std::string source, const Weights& weights);
  /// Makes the run that was added last depend on this knob. `unknown` and `start` are used only if
  /// the knob is new.
  void add_knob(const RunKnob& knob, const Unknown& unknown, double base, double start);

  /// Fits the memory knobs first, because they decide which layouts fit, and then the time knobs.
  void fit(const Reporter& reporter);

  [[nodiscard]] const std::vector<RunKnob>& knobs() const { return knobs_; }
  [[nodiscard]] const std::vector<double>& values() const { return values_; }

  /// The error of one run, as the logarithm of predicted over measured.
  struct Error {
    std::string source;
    std::string target;
    double before = 0;  // With the knobs at their priors.
    double after = 0;
    double left_out = 0;  // With the run's source left out of the fit.
    JobKind kind{};
    double doubt = 0;  // What the run's range adds to that of its kind.
  };
  [[nodiscard]] const std::vector<Error>& errors(bool of_memory) const {
    return of_memory ? memory_errors_ : time_errors_;
  }

  /// For each source, the values that the other sources' runs would give. They come from the
  /// problem as linearised around its best values.
  [[nodiscard]] const std::map<std::string, std::vector<double>>& values_without() const {
    return values_without_;
  }

  [[nodiscard]] int missed_out_of_memory() const;

 private:
  struct Entry {
    RunCase run;
    std::string source;
    Weights weights;
    std::vector<KnobUse> uses{};
    std::optional<Plan> plan{};
    Program program{};
    // A run under a load has these in place of the plan and the Program.
    std::shared_ptr<const ServedRun> served{};
    mutable std::vector<Residual> sloped{};
  };
  /// The residuals, and for each one its run's index and whether it is a measurement, rather than
  /// whether the run fitted in memory.
  struct Outcome {
    std::vector<Residual> residuals;
    std::vector<std::pair<int, bool>> origins;
  };

  /// A run's hardware and software with the knobs at some values.
  struct Trial {
    Cluster cluster;
    SharedTarget target;

    [[nodiscard]] Platform platform() const { return {cluster, target}; }
  };

  [[nodiscard]] Trial trial_at(const Entry& entry, std::span<const double> values) const;
  [[nodiscard]] static std::vector<double> time_errors(const Entry& entry, const Trial& trial);
  [[nodiscard]] static std::vector<double> memory_errors(const Entry& entry, const Trial& trial);
  [[nodiscard]] std::vector<Residual> residuals_of(const Entry& entry, bool of_memory,
                                                   std::span<const double> values,
                                                   bool slopes) const;
  void add_slopes(const Entry& entry, bool of_memory, std::span<const double> values,
                  std::vector<Residual>& residuals) const;
  [[nodiscard]] static std::vector<double> errors_at(const Entry& entry, bool of_memory,
                                                     const Trial& trial);
  [[nodiscard]] Outcome outcome(bool of_memory, std::span<const double> values, bool slopes) const;
  void choose_plans();
  /// The unknowns of the memory fit or of the time fit. Those of the other fit are held constant.
  [[nodiscard]] std::vector<Unknown> unknowns_for(bool of_memory) const;
  void improve(bool of_memory, int rounds, const Reporter& reporter);
  void leave_sources_out(bool of_memory, const Outcome& at_best);
  void record_errors(bool of_memory, const Outcome& before);

  std::vector<Entry> entries_;
  std::vector<RunKnob> knobs_;
  std::vector<Unknown> unknowns_;
  std::vector<double> values_;
  std::map<std::string, std::vector<double>> values_without_;
  std::vector<Error> time_errors_;
  std::vector<Error> memory_errors_;
};

}  // namespace tp_plan
