#include "planner/lowering/lower.hpp"

#include <vector>

#include "core/caller.hpp"
#include "planner/lowering/generation_lowering.hpp"
#include "planner/lowering/training_lowering.hpp"

namespace tp_plan {

Program lower(const Plan& plan, const LoweringOptions& options) {
  check_interrupt();  // every long computation passes through here
  if (plan.workload.inference) return lower_generation(plan, options);
  TrainingLowering lowering(plan, options, plan.layout.micro_batches);
  Program program = lowering.outline();
  std::vector<StageProgram>& stages = program.stage_programs;
  for (int stage = 0; stage < plan.layout.pp; ++stage) {
    // An observer is shown the passes of every stage.
    const auto twin = options.observer == nullptr ? lowering.twin_of(stage) : std::nullopt;
    stages[stage] = twin ? twin->stages.copy(stages[twin->original]) : lowering.lower_stage(stage);
    if (twin) lowering.reschedule(stages[stage], stage, *twin);
  }
  return program;
}

}  // namespace tp_plan
