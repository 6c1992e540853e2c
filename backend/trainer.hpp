#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/batch.hpp"
#include "backend/ranks.hpp"
#include "backend/weights.hpp"
#include "core/measurements.hpp"

namespace tp_plan {

struct TrainingSettings {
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

/// Trains a Program, one step at a time. In a job of several processes, each has one of these, and
/// all get the same results.
class Trainer {
 public:
  Trainer(Program program, TrainingSettings settings, const Site& site = {});

  /// With `dump`, also gathers the step's loss, output and gradients, before clipping.
  StepResult step(HostTensors* dump = nullptr);
  /// `weight.NAME` for each parameter that is not frozen, as the optimizer holds it now.
  HostTensors trained_weights();

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const Batch& batch() const { return batch_; }

 private:
  void load(Executor& executor) const;

  Program program_;
  TrainingSettings settings_;
  Site site_;
  Batch batch_;
  StepContext context_;
  Ranks ranks_;
};

}  // namespace tp_plan
