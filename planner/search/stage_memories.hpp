#pragma once

#include <optional>
#include <vector>

#include "planner/lowering/training_lowering.hpp"
#include "simulator/instruction_prices.hpp"
#include "simulator/liveness.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

/// The memory of a training plan's stages, by which a search drops most of the plans that it tries.
/// It lowers only the stages that are asked for, and only the start and the end of a long schedule.
/// The whole schedule may leave a few more gaps in the arena.
class StageMemories {
 public:
  /// The plan must outlive this.
  explicit StageMemories(const Plan& plan);
  StageMemories(const StageMemories&) = delete;
  StageMemories& operator=(const StageMemories&) = delete;

  const StageMemory& of(int stage);
  /// A prediction without times.
  Prediction all();

 private:
  TrainingLowering lowering_;
  Program program_;  // a twin uses the program of its original
  InstructionPrices hardware_;
  std::vector<std::optional<StageMemory>> known_;
};

}  // namespace tp_plan
