#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "planner/lowering/schedules/schedule_table.hpp"

// The schedules in which a micro-batch goes down the stages through one chunk of each, and comes
// back up through another.

namespace tp_plan {
namespace {

enum class Leg : std::uint8_t { Down, Up };

/// Numbers a stage's passes: each kind of pass takes the micro-batches of a chunk in order.
class PassCounter {
 public:
  PassCounter(const PipelineShape& shape, int stage)
      : chunks_{stage, (2 * shape.stages) - 1 - stage} {}

  ScheduledTask next(Phase phase, Leg leg) {
    return {phase, chunks_[ordinal(leg)], counts_[ordinal(leg)][ordinal(phase)]++};
  }

 private:
  std::array<int, 2> chunks_;
  std::array<std::array<int, kEnumSize<Phase>>, 2> counts_{};
};

/// The micro-batches that fill a V. ZB-V orders fewer as if the missing ones were there.
int filled_micro_batches(const PipelineShape& shape) {
  return std::max(shape.micro_batches, (2 * shape.stages) - 1);
}

class DualPipeWriter {
 public:
  DualPipeWriter(const PipelineShape& shape, int stage)
      : passes_(shape, stage),
        joins_(shape.overlap.pairs_passes || shape.overlap.messaging == Messaging::Overlapped) {}

  void forward(Leg leg) { groups_.push_back({passes_.next(Phase::Forward, leg)}); }

  /// With `puts_off`, the weight gradients wait for a call of `weights`.
  void backward(Leg leg, bool puts_off) {
    const ScheduledTask inputs = passes_.next(Phase::Backward, leg);
    const ScheduledTask own_weights = passes_.next(Phase::WeightGradient, leg);
    if (puts_off) waiting_.push_back(own_weights);
    add(puts_off ? TaskGroup{inputs} : TaskGroup{inputs, own_weights});
  }

  /// A forward pass of this leg, with a whole backward pass of the other.
  void pair(Leg leg) {
    const Leg other = leg == Leg::Down ? Leg::Up : Leg::Down;
    add({passes_.next(Phase::Forward, leg), passes_.next(Phase::Backward, other),
         passes_.next(Phase::WeightGradient, other)});
  }

  void weights() {
    groups_.push_back({waiting_.front()});
    waiting_.pop_front();
  }

  std::vector<TaskGroup> take() && { return std::move(groups_); }

 private:
  /// Messages that block may pass between the tasks, or a neighbour would wait for all of them.
  void add(const TaskGroup& group) {
    if (joins_) {
      groups_.push_back(group);
      return;
    }
    for (const ScheduledTask& task : group) groups_.push_back({task});
  }

  PassCounter passes_;
  bool joins_;
  std::vector<TaskGroup> groups_;
  std::deque<ScheduledTask> waiting_;
};

}  // namespace

int warm_up_zero_bubble_v(const PipelineShape& shape, int stage) {
  return std::min(shape.micro_batches, (2 * shape.stages) - 1 - stage) +
         std::min(shape.micro_batches, stage + 1) - 1;
}

int warm_up_dual_pipe_v(const PipelineShape& shape, int) { return 2 * shape.stages; }

int put_off_zero_bubble_v(const PipelineShape& shape, int stage) {
  const int missing = filled_micro_batches(shape) - shape.micro_batches;
  return std::max(1,
                  std::clamp(shape.stages - missing, 0, stage + 1) + std::max(0, stage - missing));
}

std::vector<TaskGroup> zero_bubble_v_passes(const ScheduleInfo&, const PipelineShape& shape,
                                            int stage) {
  using enum Leg;
  constexpr Phase kF = Phase::Forward;
  constexpr Phase kB = Phase::Backward;
  constexpr Phase kW = Phase::WeightGradient;
  PassCounter passes(shape, stage);
  std::vector<TaskGroup> groups;
  const auto repeat = [&](int times, const std::vector<std::pair<Phase, Leg>>& pattern) {
    for (int time = 0; time < times; ++time) {
      for (const auto& [phase, leg] : pattern) {
        const ScheduledTask task = passes.next(phase, leg);
        if (task.micro_batch < shape.micro_batches) groups.push_back({task});
      }
    }
  };
  const int from_here = shape.stages - stage;
  repeat((2 * from_here) - 1, {{kF, Down}});
  repeat(stage, {{kF, Up}, {kF, Down}});
  repeat(from_here, {{kF, Up}, {kB, Up}, {kW, Up}});
  repeat(filled_micro_batches(shape) - shape.stages - from_here + 1,
         {{kF, Down}, {kB, Down}, {kW, Down}, {kF, Up}, {kB, Up}, {kW, Up}});
  repeat(from_here - 1, {{kB, Down}, {kW, Down}, {kF, Up}, {kB, Up}, {kW, Up}});
  repeat(stage, {{kB, Down}, {kB, Up}});
  repeat(from_here, {{kB, Down}, {kW, Down}});
  repeat(stage, {{kW, Up}});
  repeat(stage, {{kW, Down}});
  return groups;
}

std::vector<TaskGroup> dual_pipe_v_passes(const ScheduleInfo&, const PipelineShape& shape,
                                          int stage) {
  using enum Leg;
  DualPipeWriter out(shape, stage);
  const int later = shape.stages - 1 - stage;
  for (int i = 0; i < 2 * later; ++i) out.forward(Down);
  for (int i = 0; i <= stage; ++i) {
    out.forward(Down);
    out.forward(Up);
  }
  for (int i = 0; i < later; ++i) {
    out.backward(Up, true);
    out.weights();
    out.forward(Up);
  }
  for (int i = 0; i < shape.micro_batches - shape.stages - later; ++i) {
    // At the turn, the first forward pass can run while the first gradient is still on its way.
    if (i == 0 && later == 0) {
      out.forward(Down);
      out.backward(Up, false);
    } else {
      out.pair(Down);
    }
    out.pair(Up);
  }
  for (int i = 0; i < later; ++i) {
    out.backward(Up, false);
    out.pair(Up);
  }
  for (int i = 0; i < 2 * (stage + 1); ++i) out.backward(i % 2 == 0 ? Up : Down, i > stage);
  for (int i = 0; i < later; ++i) {
    out.weights();
    out.backward(Down, true);
  }
  for (int i = 0; i <= stage; ++i) out.weights();
  return std::move(out).take();
}

}  // namespace tp_plan
