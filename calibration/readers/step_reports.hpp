#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/names.hpp"

// Chooses, among the steps that a trainer has reported, those that ran undisturbed.

namespace tp_plan {

/// Why a step says nothing of the plan.
enum class Omission : std::uint8_t {
  WarmUp,
  Evaluation,
  Checkpoint,
  Profiled,
  Overflow,  // the loss scaler skipped the optimizer
  RampUp,    // the batch had not reached its full size
  Slow,      // far slower than the rest, for no cause that the log names
};
constexpr auto enum_names(Omission) {
  return name_list("warm-up", "evaluation", "checkpoint", "profiled", "overflow", "ramp-up",
                   "slow");
}

/// One line of a log, which covers the steps since the line before it.
struct StepReport {
  std::int64_t step = 0;
  double unit_s = 0;                // the time of whatever the trainer counts: see PaceUnit
  std::optional<double> clock_s{};  // the line's time stamp
  std::optional<Omission> omission{};
  std::int64_t steps = 1;
};

struct SteadySteps {
  double unit_s = 0;  // the median over the reports that count
  double spread = 0;  // their median deviation from that, as a share of it
  /// How many of the trainer's units a step has, by the time stamps. It can only be too high.
  std::optional<double> units_by_clock{};
  std::int64_t counted = 0;
  std::set<std::int64_t> reports{};  // the numbers of the steps whose reports count
  std::map<Omission, std::int64_t> left_out{};
  std::string caveat{};
};

/// Takes a log's events in the order of its lines. Ranks may repeat a report, and a job that was
/// restarted may repeat steps.
class StepReports {
 public:
  explicit StepReports(std::string path) : path_(std::move(path)) {}

  /// A process starts, so the next report is one of warm-up.
  void start() { pending_ = Omission::WarmUp; }
  /// Something has happened that disturbs the next report.
  void disturb(Omission cause);
  /// The same for the report that covers this step. The lines of several nodes keep no order.
  void disturb_step(std::int64_t step, Omission cause) { disturbed_.emplace(step, cause); }
  void add(StepReport report);
  /// Counts unless a further step is reported afterwards.
  void run_out_of_memory() { is_out_of_memory_ = true; }

  [[nodiscard]] bool empty() const { return reports_.empty(); }
  [[nodiscard]] bool ends_out_of_memory() const { return is_out_of_memory_; }
  /// Refuses a log that has only warm-up, or that holds two runs of different speeds.
  [[nodiscard]] SteadySteps steady() const;

 private:
  [[nodiscard]] std::vector<StepReport> with_omissions() const;

  std::string path_;
  std::map<std::int64_t, StepReport> reports_;
  std::map<std::int64_t, Omission> disturbed_;
  std::optional<Omission> pending_;
  std::set<std::int64_t> repeated_;
  std::map<std::int64_t, double> contradicted_;  // the ratio of two reports of one step
  bool is_out_of_memory_ = false;
};

}  // namespace tp_plan
