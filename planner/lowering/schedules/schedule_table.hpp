#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/enum_table.hpp"
#include "core/inline_vector.hpp"
#include "program/program.hpp"

// The pipeline schedules. Lowering, the plan file's checks and the search's bounds know a schedule
// only by its row in this table.

namespace tp_plan {

enum class Schedule : std::uint8_t {
  GPipe,
  OneFOneB,
  Interleaved,
  ZeroBubble,
  ZeroBubbleV,
  DualPipeV
};

/// What the software runs side by side under a schedule.
struct Overlap {
  Messaging messaging = Messaging::InTurn;
  bool pairs_passes = false;  // one micro-batch's tokens travel while another one computes
};

struct PipelineShape {
  int stages = 1;
  int virtual_stages = 1;  // the chunks of each stage
  int micro_batches = 1;
  Overlap overlap{};
};

/// One pass of a micro-batch through a chunk of layers, or one of its messages.
struct ScheduledTask {
  Phase phase{};
  int chunk = 0;
  int micro_batch = 0;
  Tie tie = Tie::None;
};

/// Tasks that a stage runs with no message between them, such as a forward and a backward pass.
using TaskGroup = InlineVector<ScheduledTask, 3>;

struct ScheduleInfo {
  std::string_view name;
  /// Of schedules that are equally fast, the search keeps the one that is lowest in this order.
  int preference;
  /// Whether several chunks are dealt to each stage in turn. The micro-batches must then be a
  /// multiple of the stages.
  bool interleaves;
  /// Whether each stage has two chunks, which lead to the last stage and back in a V.
  bool folds;
  /// Whether it can run a forward pass beside another micro-batch's backward pass.
  bool pairs_passes;
  int least_micro_batches;  // for each stage
  /// Whether the weights' gradients are a task of their own, which can be put off.
  bool splits_backward;
  /// The stage that holds a chunk.
  int (*stage_of)(int chunk, int stages);
  /// The forward passes that a stage is ahead by when it alternates with backward passes.
  int (*warm_up)(const PipelineShape& shape, int stage);
  /// The most backward passes of a stage that wait for their weight gradients.
  int (*put_off)(const PipelineShape& shape, int stage);
  /// The stage's computing tasks in order. The messages between them follow from that.
  std::vector<TaskGroup> (*generate)(const ScheduleInfo& schedule, const PipelineShape& shape,
                                     int stage);

  /// Whether a pipeline of several stages can have so many chunks and micro-batches.
  [[nodiscard]] bool suits(const PipelineShape& shape) const;
};

inline int stage_in_turn(int chunk, int stages) { return chunk % stages; }
inline int stage_in_v(int chunk, int stages) {
  return chunk < stages ? chunk : (2 * stages) - 1 - chunk;
}

int warm_up_with_all(const PipelineShape& shape, int stage);
int warm_up_for_later_stages(const PipelineShape& shape, int stage);
int warm_up_interleaved(const PipelineShape& shape, int stage);
int warm_up_zero_bubble_v(const PipelineShape& shape, int stage);
int warm_up_dual_pipe_v(const PipelineShape& shape, int stage);

int put_off_none(const PipelineShape& shape, int stage);
int put_off_by_stage(const PipelineShape& shape, int stage);
int put_off_zero_bubble_v(const PipelineShape& shape, int stage);

/// The warm-up, then one forward and one backward pass in turns, then the remaining backward
/// passes.
std::vector<TaskGroup> alternate_passes(const ScheduleInfo& schedule, const PipelineShape& shape,
                                        int stage);
/// ZB-V of Qi et al., in the order that torch.distributed.pipelining gives it.
std::vector<TaskGroup> zero_bubble_v_passes(const ScheduleInfo& schedule,
                                            const PipelineShape& shape, int stage);
/// DeepSeek's DualPipeV.
std::vector<TaskGroup> dual_pipe_v_passes(const ScheduleInfo& schedule, const PipelineShape& shape,
                                          int stage);

constexpr ScheduleInfo table_row(Schedule schedule) {
  switch (schedule) {
    case Schedule::GPipe:
      return {.name = "gpipe",
              .preference = 2,
              .interleaves = false,
              .folds = false,
              .pairs_passes = false,
              .least_micro_batches = 0,
              .splits_backward = false,
              .stage_of = stage_in_turn,
              .warm_up = warm_up_with_all,
              .put_off = put_off_none,
              .generate = alternate_passes};
    case Schedule::OneFOneB:
      return {.name = "1f1b",
              .preference = 0,
              .interleaves = false,
              .folds = false,
              .pairs_passes = false,
              .least_micro_batches = 0,
              .splits_backward = false,
              .stage_of = stage_in_turn,
              .warm_up = warm_up_for_later_stages,
              .put_off = put_off_none,
              .generate = alternate_passes};
    case Schedule::Interleaved:
      return {.name = "interleaved",
              .preference = 3,
              .interleaves = true,
              .folds = false,
              .pairs_passes = true,
              .least_micro_batches = 0,
              .splits_backward = false,
              .stage_of = stage_in_turn,
              .warm_up = warm_up_interleaved,
              .put_off = put_off_none,
              .generate = alternate_passes};
    case Schedule::ZeroBubble:
      return {.name = "zero-bubble",
              .preference = 1,
              .interleaves = false,
              .folds = false,
              .pairs_passes = false,
              .least_micro_batches = 0,
              .splits_backward = true,
              .stage_of = stage_in_turn,
              .warm_up = warm_up_for_later_stages,
              .put_off = put_off_by_stage,
              .generate = alternate_passes};
    case Schedule::ZeroBubbleV:
      return {.name = "zero-bubble-v",
              .preference = 4,
              .interleaves = false,
              .folds = true,
              .pairs_passes = false,
              .least_micro_batches = 0,
              .splits_backward = true,
              .stage_of = stage_in_v,
              .warm_up = warm_up_zero_bubble_v,
              .put_off = put_off_zero_bubble_v,
              .generate = zero_bubble_v_passes};
    case Schedule::DualPipeV:
      return {.name = "dualpipe-v",
              .preference = 5,
              .interleaves = false,
              .folds = true,
              .pairs_passes = true,
              .least_micro_batches = 2,
              .splits_backward = true,
              .stage_of = stage_in_v,
              .warm_up = warm_up_dual_pipe_v,
              .put_off = put_off_by_stage,
              .generate = dual_pipe_v_passes};
  }
  return {};
}

}  // namespace tp_plan
