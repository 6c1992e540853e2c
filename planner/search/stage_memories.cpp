#include "planner/search/stage_memories.hpp"

#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "simulator/memory_curve.hpp"

namespace tp_plan {

StageMemories::StageMemories(const Plan& plan)
    : lowering_(plan, {.labels_operators = false}, micro_batches_to_peak(plan.layout)),
      program_(lowering_.outline()),
      hardware_(program_, plan.platform(), false, {}),
      known_(plan.layout.pp) {}

const StageMemory& StageMemories::of(int stage) {
  std::optional<StageMemory>& memory = known_[stage];
  if (memory) return *memory;
  const auto twin = lowering_.twin_of(stage);
  const int original = twin ? twin->original : stage;
  StageProgram& stage_program = program_.stage_programs[original];
  if (twin) {
    lowering_.reschedule(stage_program, stage, *twin);
  } else {
    stage_program = lowering_.lower_stage(stage);
  }
  return memory.emplace(stage_memory(stage_program, lowering_.ranges_of(original),
                                     hardware_.part(stage * program_.ranks_per_stage)));
}

Prediction StageMemories::all() {
  std::vector<StageMemory> stages;
  stages.reserve(program_.stages);
  for (int stage = 0; stage < program_.stages; ++stage) stages.push_back(of(stage));
  return memory_prediction(std::move(stages));
}

}  // namespace tp_plan
