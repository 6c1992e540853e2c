#include "planner/lowering/schedules/pipeline_schedule.hpp"

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// The chunk that sends the task its input, or -1.
int source_of(const ScheduledTask& task, int chunks) {
  if (task.phase == Phase::Forward) return task.chunk - 1;
  return task.phase == Phase::Backward && task.chunk + 1 < chunks ? task.chunk + 1 : -1;
}

/// Adds a group's tasks, each tied to the next where the software runs them together.
void add_group(std::vector<ScheduledTask>& schedule, const TaskGroup& group, Overlap overlap) {
  for (int index = 0; index < group.size(); ++index) {
    ScheduledTask& task = schedule.emplace_back(group[index]);
    if (index + 1 == group.size()) break;
    if (overlap.pairs_passes && task.phase == Phase::Forward) {
      task.tie = Tie::Beside;
    } else if (overlap.messaging == Messaging::Overlapped) {
      task.tie = Tie::Before;
    }
  }
}

/// Plays the stages' groups of tasks as if each took one tick, and started as early as it could.
class Ticks {
 public:
  Ticks(const Layout& layout, Overlap overlap)
      : chunks_(length(layout.chunks)), next_(layout.pp), ended_(std::size_t{2} * chunks_) {
    const ScheduleInfo& info = info_of(layout.schedule);
    PipelineShape shape = layout.pipeline_shape();
    shape.overlap = overlap;
    for (int stage = 0; stage < layout.pp; ++stage) {
      groups_.push_back(info.generate(info, shape, stage));
      left_ += groups_.back().size();
    }
  }

  [[nodiscard]] std::size_t group_count(int stage) const { return groups_[stage].size(); }

  /// The groups of the next tick, in the order of their stages. There are none after the last.
  const std::vector<const TaskGroup*>& next() {
    started_.clear();
    for (int stage = 0; stage < length(groups_); ++stage) {
      int& own = next_[stage];
      if (own < length(groups_[stage]) && is_ready(groups_[stage][own]))
        started_.push_back(&groups_[stage][own++]);
    }
    for (const TaskGroup* group : started_) {
      for (const ScheduledTask& task : *group) {
        if (task.phase == Phase::WeightGradient) continue;
        int& ended = ended_[place_of(task.phase, task.chunk)];
        ensure(ended++ == task.micro_batch, "a chunk takes its micro-batches in order");
      }
    }
    ensure(!started_.empty() || left_ == 0, "a schedule ends");
    left_ -= started_.size();
    return started_;
  }

 private:
  static int place_of(Phase phase, int chunk) {
    return (2 * chunk) + (phase == Phase::Forward ? 0 : 1);
  }

  [[nodiscard]] bool is_ready(const TaskGroup& group) const {
    return std::ranges::all_of(group, [&](const ScheduledTask& task) {
      const int source = source_of(task, chunks_);
      return source < 0 || ended_[place_of(task.phase, source)] > task.micro_batch;
    });
  }

  int chunks_;
  std::vector<std::vector<TaskGroup>> groups_;  // by stage
  std::size_t left_ = 0;
  std::vector<int> next_;   // by stage
  std::vector<int> ended_;  // the micro-batches that have passed each chunk, in each direction
  std::vector<const TaskGroup*> started_;
};

/// Adds the send and the receive that bring `task` its input.
void add_message(std::vector<std::vector<ScheduledTask>>& schedule,
                 const std::vector<int>& stage_of, const ScheduledTask& task) {
  const int source = source_of(task, length(stage_of));
  const bool forward = task.phase == Phase::Forward;
  if (stage_of[source] != stage_of[task.chunk])
    schedule[stage_of[source]].emplace_back(forward ? Phase::SendOutput : Phase::SendGradient,
                                            source, task.micro_batch);
  schedule[stage_of[task.chunk]].emplace_back(
      forward ? Phase::ReceiveInput : Phase::ReceiveGradient, task.chunk, task.micro_batch);
}

}  // namespace

std::vector<std::vector<ScheduledTask>> pipeline_schedule(const Layout& layout, Overlap overlap) {
  Ticks ticks(layout, overlap);

  // A message is sent only when its receiver is about to use it. With stages of equal speed,
  // neither end then waits longer than it would anyway. Even stages send first, so that blocking
  // sends do not wait for each other along the whole pipeline. A message that does not block is
  // listed at the same place, and the replay lets it leave as soon as its data is ready.
  const int pp = layout.pp;
  std::vector<std::vector<ScheduledTask>> schedule(pp);
  for (int stage = 0; stage < pp; ++stage) schedule[stage].reserve(3 * ticks.group_count(stage));
  std::vector<int> stage_of(layout.chunks.size());
  for (int chunk = 0; chunk < length(stage_of); ++chunk) stage_of[chunk] = layout.stage_of(chunk);
  // The messages that this tick's tasks need, in four turns: activations from even stages, then
  // from odd stages, and then gradients in the same order.
  std::array<std::vector<const ScheduledTask*>, 4> turns;
  const int chunks = length(stage_of);
  const auto sender_of = [&](const ScheduledTask* task) {
    return stage_of[source_of(*task, chunks)];
  };
  for (const std::vector<const TaskGroup*>* groups = &ticks.next(); !groups->empty();
       groups = &ticks.next()) {
    for (const TaskGroup* group : *groups) {
      for (const ScheduledTask& task : *group) {
        if (source_of(task, chunks) >= 0)
          turns[(task.phase == Phase::Forward ? 0 : 2) + (sender_of(&task) % 2)].push_back(&task);
      }
    }
    for (auto& turn : turns) {
      if (!std::ranges::is_sorted(turn, {}, sender_of)) std::ranges::sort(turn, {}, sender_of);
      for (const ScheduledTask* task : turn) add_message(schedule, stage_of, *task);
      turn.clear();
    }
    for (const TaskGroup* group : *groups)
      add_group(schedule[stage_of[(*group)[0].chunk]], *group, overlap);
  }
  return schedule;
}

int forwards_in_flight(const Layout& layout, int stage) {
  return std::min(layout.micro_batches * layout.virtual_stages(),
                  info_of(layout.schedule).warm_up(layout.pipeline_shape(), stage) + 1);
}

int micro_batches_to_peak(const Layout& layout) {
  constexpr int kPeriods = 3;  // to fill the pipeline, and to pass through its steady state
  // A V has slots of many sizes, and the gaps between them do not repeat.
  if (layout.folds()) return layout.micro_batches;
  Layout shorter = layout;
  shorter.micro_batches = (kPeriods * layout.pp) + (layout.micro_batches % layout.pp);
  const bool settles = forwards_in_flight(shorter, 0) == forwards_in_flight(layout, 0) &&
                       (!layout.interleaves() || layout.micro_batches % layout.pp == 0);
  return settles ? std::min(shorter.micro_batches, layout.micro_batches) : layout.micro_batches;
}

int weight_gradients_in_flight(const Layout& layout, int stage) {
  return info_of(layout.schedule).put_off(layout.pipeline_shape(), stage);
}

}  // namespace tp_plan
