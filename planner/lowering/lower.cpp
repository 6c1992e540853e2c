#include "planner/lowering/lower.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "planner/lowering/chunk_lowering.hpp"
#include "planner/lowering/generation_lowering.hpp"
#include "planner/lowering/hand_over.hpp"
#include "planner/lowering/passes/stage_passes.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/schedules/pipeline_schedule.hpp"

namespace tp_plan {
namespace {

StageProgram lower_stage(const Plan& plan, const LoweringOptions& options, int stage,
                         const std::vector<std::vector<Segment>>& chunks,
                         const std::vector<ScheduledTask>& scheduled) {
  const Layout& layout = plan.layout;
  StageProgram stage_program;
  constexpr std::size_t kUsualBuffers = 256;
  stage_program.buffers.reserve(kUsualBuffers);
  ProgramRecorder emitter(plan, options, stage_program);
  StageState state(emitter, stage, chunks);
  std::vector<ChunkTasks> tasks(chunks.size());
  for (int chunk = 0; chunk < length(chunks); ++chunk) {
    if (layout.stage_of(chunk) != stage) continue;
    tasks[chunk] = lower_chunk(chunk, chunks, state, emitter);
    if (chunk > 0 && layout.stage_of(chunk - 1) == stage)
      add_hand_over(chunk - 1, tasks[chunk - 1], tasks[chunk], emitter);
  }
  const auto add_once = [&](Task task) {
    stage_program.schedule.push_back({length(stage_program.tasks), 0});
    stage_program.tasks.push_back(std::move(task));
  };
  auto [prepare, reduce, update] = std::move(state).finish();
  stage_program.schedule.reserve(scheduled.size() + 3);
  add_once(std::move(prepare));
  for (const auto& [phase, chunk, micro_batch, tie] : scheduled) {
    const ChunkTasks& own = tasks[chunk];
    const bool is_last = micro_batch + 1 == layout.micro_batches;
    stage_program.schedule.push_back(
        {(is_last ? own.last : own.usual)[ordinal(phase)], micro_batch, tie});
  }
  add_once(std::move(reduce));
  add_once(std::move(update));
  run_stage_passes(emitter, stage, {}, layout.micro_batches);
  return stage_program;
}

}  // namespace

Program lower(const Plan& plan, const LoweringOptions& options) {
  check_interrupt();  // every long computation passes through here
  if (plan.workload.inference) return lower_generation(plan, options);
  const Layout& layout = plan.layout;
  Program program{layout.mesh(),        {},        layout.stages().stride,
                  layout.micro_batches, layout.pp, layout.attention_ring()};
  const std::vector<std::vector<Segment>> chunks = segments_of(plan.graph, layout.chunks);
  const Overlap overlap = overlap_of(plan);
  program.messaging = overlap.messaging;
  const std::vector<std::vector<ScheduledTask>> scheduled = pipeline_schedule(layout, overlap);
  for (int stage = 0; stage < layout.pp; ++stage)
    program.stage_programs.push_back(lower_stage(plan, options, stage, chunks, scheduled[stage]));
  return program;
}

}  // namespace tp_plan
