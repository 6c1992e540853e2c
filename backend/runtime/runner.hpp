#pragma once

#include "backend/checkpoint/weights.hpp"
#include "backend/runtime/ranks.hpp"
#include "backend/runtime/training_progress.hpp"
#include "program/statistics.hpp"

namespace tp_plan {

class Dataset;

struct RunSettings {
  std::uint64_t seed = 0;
  Weights weights{};
  std::optional<JsonNode> tokens{};
  OptimizerSettings optimizer{};
  /// In training: for each depth from 1 on, the rows to give an input of tokens that is so far
  /// `ahead`, in place of the later ones of `tokens`.
  std::vector<JsonNode> later_tokens{};
  std::shared_ptr<const Checkpoint> inputs{};  // in training: a batch of every input
  bool is_timed = true;                        // as in StepContext

  std::shared_ptr<const Dataset> data{};  // Without it, every step has the same batch.
  LearningRateSchedule schedule{};
  TrainingProgress start{};

  Sampling sampling{};
  std::vector<std::int32_t> stop_tokens{};
};

struct StepResult {
  StepStatistics statistics;
  /// For each stage and each of its `counted_instructions`: the busy seconds of all calls, on the
  /// slowest rank.
  std::vector<std::vector<double>> seconds;
};

/// One rank's training step or generation. It calls its second argument once it has done its part
/// for the first token.
using RankStep = std::function<Executor::Outcome(Executor&, const std::function<void()>&)>;

/// Runs and times one step on all ranks. Every process gets the same result. The gradient norm
/// still includes the loss scale.
StepResult measure_step(const Program& program, const ExecutionContext& execution, Ranks& ranks,
                        int step, const RankStep& work);

/// Runs a Program repeatedly and measures it. If there are several processes, each has a Runner,
/// and all get the same results.
class Runner {
 public:
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  /// With `dump`, also gathers what the step computed.
  virtual StepResult step(HostTensors* dump) = 0;

  [[nodiscard]] const Program& program() const { return program_; }

 protected:
  Runner(Program program, RunSettings settings, const ExecutionContext& execution)
      : program_(std::move(program)), settings_(std::move(settings)), execution_(execution) {}

  StepResult measure(Ranks& ranks, int step, const RankStep& work) const {
    return measure_step(program_, execution_, ranks, step, work);
  }

  [[nodiscard]] const RunSettings& settings() const { return settings_; }
  [[nodiscard]] ProcessWorld& world() const { return *execution_.world; }

 private:
  Program program_;
  RunSettings settings_;
  ExecutionContext execution_;
};

}  // namespace tp_plan
