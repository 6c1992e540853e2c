#include "planner/lowering/schedules/schedule_table.hpp"

#include <algorithm>

namespace tp_plan {
namespace {

/// Interleaved micro-batches pass through a stage's chunks in groups. A group has as many as there
/// are stages, or else the next larger number that divides the micro-batches.
int interleaved_group_size(const PipelineShape& shape) {
  int size = std::min(shape.stages, shape.micro_batches);
  while (shape.micro_batches % size != 0) ++size;
  return size;
}

int forward_passes(const PipelineShape& shape) {
  return shape.micro_batches * shape.virtual_stages;
}

}  // namespace

bool ScheduleInfo::suits(const PipelineShape& shape) const {
  if (shape.micro_batches < least_micro_batches * shape.stages) return false;
  if (interleaves) return shape.virtual_stages > 1 && shape.micro_batches % shape.stages == 0;
  return shape.virtual_stages == (folds ? 2 : 1);
}

int warm_up_with_all(const PipelineShape& shape, int) { return forward_passes(shape); }

int warm_up_for_later_stages(const PipelineShape& shape, int stage) {
  return std::min(forward_passes(shape), shape.stages - stage - 1);
}

int warm_up_interleaved(const PipelineShape& shape, int stage) {
  if (shape.micro_batches < shape.stages) return forward_passes(shape);  // too few to alternate
  const int later_stages = shape.stages - stage - 1;
  return std::min(forward_passes(shape), (2 * later_stages) + ((shape.virtual_stages - 1) *
                                                               interleaved_group_size(shape)));
}

int put_off_none(const PipelineShape&, int) { return 0; }

int put_off_by_stage(const PipelineShape& shape, int stage) {
  return std::min(shape.micro_batches, stage + 1);
}

std::vector<TaskGroup> alternate_passes(const ScheduleInfo& schedule, const PipelineShape& shape,
                                        int stage) {
  const int own_chunks = shape.virtual_stages;
  const int all = forward_passes(shape);
  const int group = schedule.interleaves ? interleaved_group_size(shape) : shape.stages;
  const auto nth = [&](Phase phase, int index) {
    if (own_chunks == 1) return ScheduledTask{phase, stage, index};
    const int turn = index / group % own_chunks;
    const int own = phase == Phase::Forward ? turn : own_chunks - 1 - turn;
    return ScheduledTask{phase, (own * shape.stages) + stage,
                         (index / (group * own_chunks) * group) + (index % group)};
  };
  std::vector<TaskGroup> groups;
  groups.reserve(std::size_t{schedule.splits_backward ? 3U : 2U} * all);
  const auto add = [&](Phase phase, int index) {
    groups.emplace_back().push_back(nth(phase, index));
  };
  // The passes of a pair must not depend on each other, which takes one more forward pass.
  const bool pairs = shape.overlap.pairs_passes;
  const int ahead = std::min(all, schedule.warm_up(shape, stage) + (pairs ? 1 : 0));
  // Where messages block, an interleaved stage exchanges them only after both passes.
  const bool joins =
      pairs || (schedule.interleaves && shape.overlap.messaging != Messaging::Overlapped);
  for (int index = 0; index < ahead; ++index) add(Phase::Forward, index);
  for (int index = 0; index < all; ++index) {
    const bool alternates = ahead + index < all;
    if (alternates) add(Phase::Forward, ahead + index);
    if (alternates && joins) {
      groups.back().push_back(nth(Phase::Backward, index));
    } else {
      add(Phase::Backward, index);
    }
    // Later stages put their weight gradients off, into the time that they would spend idle.
    if (schedule.splits_backward && index >= stage) add(Phase::WeightGradient, index - stage);
  }
  for (int index = std::max(0, all - stage); schedule.splits_backward && index < all; ++index)
    add(Phase::WeightGradient, index);
  return groups;
}

}  // namespace tp_plan
