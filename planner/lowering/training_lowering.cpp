#include "planner/lowering/training_lowering.hpp"

#include <utility>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "planner/lowering/hand_over.hpp"
#include "planner/lowering/passes/place_buffers.hpp"
#include "planner/lowering/passes/stage_passes.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/lowering/schedules/pipeline_schedule.hpp"

namespace tp_plan {

TrainingLowering::TrainingLowering(const Plan& plan, const LoweringOptions& options,
                                   int micro_batches)
    : plan_(plan),
      options_(options),
      layout_(plan.layout),
      overlap_(overlap_of(plan)),
      chunks_(segments_of(plan.graph, layout_.chunks)),
      chunks_by_stage_(layout_.chunks_by_stage()),
      tasks_(chunks_.size()),
      ranges_(layout_.pp),
      has_twins_(layout_.pp > 1 && !ties_layers(plan.graph)) {
  layout_.micro_batches = micro_batches;
  scheduled_ = pipeline_schedule(layout_, overlap_);
}

Program TrainingLowering::outline() const {
  return {.mesh = layout_.mesh(),
          .stage_programs = std::vector<StageProgram>(layout_.pp),
          .ranks_per_stage = layout_.stages().stride,
          .micro_batches = layout_.micro_batches,
          .stages = layout_.pp,
          .attention_ring = layout_.attention_ring(),
          .messaging = overlap_.messaging};
}

/// The stage's last three tasks are those that it runs once.
std::vector<ScheduleEntry> TrainingLowering::schedule_of(int stage, int task_count) const {
  std::vector<ScheduleEntry> schedule;
  schedule.reserve(scheduled_[stage].size() + 3);
  schedule.push_back({task_count - 3});
  for (const auto& [phase, chunk, micro_batch, tie] : scheduled_[stage]) {
    const ChunkTasks& own = tasks_[chunk];
    const bool is_last = micro_batch + 1 == layout_.micro_batches;
    schedule.emplace_back((is_last ? own.last : own.usual)[ordinal(phase)], micro_batch, tie);
  }
  schedule.insert(schedule.end(), {{task_count - 2}, {task_count - 1}});
  return schedule;
}

StageProgram TrainingLowering::lower_stage(int stage) {
  check_interrupt();
  StageProgram stage_program;
  constexpr std::size_t kUsualBuffers = 256;
  stage_program.buffers.reserve(kUsualBuffers);
  ProgramRecorder emitter(plan_, options_, stage_program);
  StageState state(emitter, stage, chunks_);
  for (const int chunk : chunks_by_stage_[stage]) {
    tasks_[chunk] = lower_chunk(chunk, chunks_, state, emitter);
    if (chunk > 0 && layout_.stage_of(chunk - 1) == stage)
      add_hand_over(chunk - 1, tasks_[chunk - 1], tasks_[chunk], emitter);
  }
  auto [prepare, reduce, update] = std::move(state).finish();
  for (Task* task : {&prepare, &reduce, &update}) stage_program.tasks.push_back(std::move(*task));
  stage_program.schedule = schedule_of(stage, length(stage_program.tasks));
  ranges_[stage] = run_stage_passes(emitter, stage, {}, layout_.micro_batches);
  originals_.push_back(stage);
  return stage_program;
}

std::optional<TrainingLowering::Twin> TrainingLowering::twin_of(int stage) const {
  if (!has_twins_) return std::nullopt;
  for (const int original : originals_) {
    if (std::optional<TwinStages> stages =
            TwinStages::match(plan_, chunks_, chunks_by_stage_[original], chunks_by_stage_[stage]))
      return Twin{original, *std::move(stages)};
  }
  return std::nullopt;
}

void TrainingLowering::reschedule(StageProgram& stage_program, int stage, const Twin& twin) {
  for (const auto& [from, to] : twin.stages.chunks()) tasks_[to] = tasks_[from];
  stage_program.schedule = schedule_of(stage, length(stage_program.tasks));
  place_slots(stage_program, layout_.micro_batches);
}

}  // namespace tp_plan
