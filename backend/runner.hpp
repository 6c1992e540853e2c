#pragma once

#include "backend/ranks.hpp"
#include "backend/weights.hpp"
#include "core/measurements.hpp"

namespace tp_plan {

struct RunSettings {
  std::uint64_t seed = 0;
  Weights weights{};
  std::optional<JsonNode> tokens{};
  OptimizerSettings optimizer{};
};

struct StepResult {
  StepStatistics statistics;
  /// For each role and each of its `counted_steps`: the busy seconds of all calls, on the slowest
  /// rank.
  std::vector<std::vector<double>> seconds;
};

/// One rank's step. It calls its second argument once it has done its part for the first token.
using RankStep = std::function<Executor::Outcome(Executor&, const std::function<void()>&)>;

/// Every process gets the same result. The gradient norm is as it is stored.
StepResult measure_step(const Program& program, const Site& site, Ranks& ranks, int step,
                        const RankStep& work);

/// Runs a Program again and again, and measures it. In a job of several processes, each has one of
/// these, and all get the same results.
class Runner {
 public:
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  /// With `dump`, also gathers what the step computed.
  virtual StepResult step(HostTensors* dump) = 0;

  [[nodiscard]] const Program& program() const { return program_; }

 protected:
  Runner(Program program, RunSettings settings, const Site& site)
      : program_(std::move(program)), settings_(std::move(settings)), site_(site) {}

  StepResult measure(Ranks& ranks, int step, const RankStep& work) const {
    return measure_step(program_, site_, ranks, step, work);
  }

  [[nodiscard]] const RunSettings& settings() const { return settings_; }
  [[nodiscard]] Job& job() const { return *site_.job; }

 private:
  Program program_;
  RunSettings settings_;
  Site site_;
};

}  // namespace tp_plan
