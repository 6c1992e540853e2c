#pragma once

#include <optional>
#include <vector>

#include "planner/lowering/chunk_lowering.hpp"
#include "planner/lowering/twin_stages.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {

/// Lowers the stages of a training step, in any order.
class TrainingLowering {
 public:
  /// The schedule has only the first `micro_batches`. The plan must outlive this.
  TrainingLowering(const Plan& plan, const LoweringOptions& options, int micro_batches);

  /// The Program, with an empty program for each stage.
  [[nodiscard]] Program outline() const;
  StageProgram lower_stage(int stage);
  /// The live ranges of a stage that has been lowered. They point into its program.
  [[nodiscard]] const TaskRanges& ranges_of(int stage) const { return ranges_[stage]; }

  struct Twin {
    int original;  // a stage that has been lowered
    TwinStages stages;
  };
  [[nodiscard]] std::optional<Twin> twin_of(int stage) const;
  /// Gives the original's program, or a copy of it, the schedule of its twin `stage`.
  void reschedule(StageProgram& stage_program, int stage, const Twin& twin);

 private:
  [[nodiscard]] std::vector<ScheduleEntry> schedule_of(int stage, int task_count) const;

  const Plan& plan_;
  LoweringOptions options_;
  Layout layout_;  // with the micro-batches that are scheduled
  Overlap overlap_;
  std::vector<std::vector<Segment>> chunks_;
  std::vector<std::vector<int>> chunks_by_stage_;
  std::vector<ChunkTasks> tasks_;   // by chunk
  std::vector<TaskRanges> ranges_;  // by stage
  bool has_twins_;
  std::vector<std::vector<ScheduledTask>> scheduled_;
  std::vector<int> originals_;
};

}  // namespace tp_plan
