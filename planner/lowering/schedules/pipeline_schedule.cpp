#include "planner/lowering/schedules/pipeline_schedule.hpp"

#include <algorithm>
#include <array>
#include <tuple>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

struct Round {
  TaskGroup tasks;
  int start = 0;  // the tick at which the round starts
};

/// The chunk that sends the task its input, or -1.
int source_of(const ScheduledTask& task, int chunks) {
  if (task.phase == Phase::Forward) return task.chunk - 1;
  return task.phase == Phase::Backward && task.chunk + 1 < chunks ? task.chunk + 1 : -1;
}

/// Starts each round as early as it could if all took one tick.
void set_starts(std::vector<std::vector<Round>>& stages, const Layout& layout) {
  const int chunks = length(layout.chunks);
  std::vector<int> ends(std::size_t{2} * chunks * layout.micro_batches, -1);
  const auto end_of = [&](const ScheduledTask& task, int chunk) -> int& {
    return ends[(2 * ((std::int64_t{task.micro_batch} * chunks) + chunk)) +
                (task.phase == Phase::Forward ? 0 : 1)];
  };
  const auto try_start = [&](Round& round, int free) {
    round.start = free;
    for (const ScheduledTask& task : round.tasks) {
      const int source = source_of(task, chunks);
      const int ready = source < 0 ? 0 : end_of(task, source);
      if (ready < 0) return false;
      round.start = std::max(round.start, ready);
    }
    for (const ScheduledTask& task : round.tasks) {
      if (task.phase != Phase::WeightGradient) end_of(task, task.chunk) = round.start + 1;
    }
    return true;
  };
  std::vector<int> done(layout.pp);
  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < layout.pp; ++stage) {
      std::vector<Round>& rounds = stages[stage];
      for (int& next = done[stage];
           next < length(rounds) &&
           try_start(rounds[next], next == 0 ? 0 : rounds[next - 1].start + 1);
           ++next) {
        moved = true;
      }
    }
  }
  ensure(std::ranges::equal(done, stages, {}, {}, length<std::vector<Round>>), "a schedule ends");
}

/// Calls `visit(round)` for the rounds that start at each tick, and then `end_tick()`.
template <class Visit, class EndTick>
void for_each_tick(const std::vector<std::vector<Round>>& stages, const Visit& visit,
                   const EndTick& end_tick) {
  int last_tick = 0;
  for (const std::vector<Round>& rounds : stages)
    last_tick = std::max(last_tick, rounds.back().start);
  std::vector<std::size_t> next(stages.size());
  for (int tick = 0; tick <= last_tick; ++tick) {
    for (int stage = 0; stage < length(stages); ++stage) {
      if (next[stage] < stages[stage].size() && stages[stage][next[stage]].start == tick)
        visit(stages[stage][next[stage]++]);
    }
    end_tick();
  }
}

TaskGroup tied(TaskGroup group, Overlap overlap) {
  for (int index = 0; index + 1 < group.size(); ++index) {
    if (overlap.pairs_passes && group[index].phase == Phase::Forward) {
      group[index].tie = Tie::Beside;
    } else if (overlap.messaging == Messaging::Overlapped) {
      group[index].tie = Tie::Before;
    }
  }
  return group;
}

std::vector<std::vector<Round>> rounds_of(const Layout& layout, Overlap overlap) {
  std::vector<std::vector<Round>> stages(layout.pp);
  const ScheduleInfo& info = info_of(layout.schedule);
  PipelineShape shape = layout.pipeline_shape();
  shape.overlap = overlap;
  for (int stage = 0; stage < layout.pp; ++stage) {
    const std::vector<TaskGroup> groups = info.generate(info, shape, stage);
    stages[stage].reserve(groups.size());
    for (const TaskGroup& group : groups) stages[stage].push_back({tied(group, overlap)});
  }
  set_starts(stages, layout);
  return stages;
}

/// Adds the send and the receive that bring `task` its input from the chunk `source`.
void add_message(std::vector<std::vector<ScheduledTask>>& schedule,
                 const std::vector<int>& stage_of, int source, const ScheduledTask& task) {
  const bool forward = task.phase == Phase::Forward;
  if (stage_of[source] != stage_of[task.chunk])
    schedule[stage_of[source]].push_back(
        {forward ? Phase::SendOutput : Phase::SendGradient, source, task.micro_batch});
  schedule[stage_of[task.chunk]].push_back(
      {forward ? Phase::ReceiveInput : Phase::ReceiveGradient, task.chunk, task.micro_batch});
}

}  // namespace

std::vector<std::vector<ScheduledTask>> pipeline_schedule(const Layout& layout, Overlap overlap) {
  const std::vector<std::vector<Round>> stages = rounds_of(layout, overlap);

  // A message is sent only when its receiver is about to use it. With stages of equal speed,
  // neither end then waits longer than it would anyway. Even stages send first, so that blocking
  // sends do not wait for each other along the whole pipeline. A message that does not block is
  // listed at the same place, and the replay lets it leave as soon as its data is ready.
  const int pp = layout.pp;
  std::vector<std::vector<ScheduledTask>> schedule(pp);
  for (int stage = 0; stage < pp; ++stage) schedule[stage].reserve(3 * stages[stage].size());
  std::vector<int> stage_of(layout.chunks.size());
  for (int chunk = 0; chunk < length(stage_of); ++chunk) stage_of[chunk] = layout.stage_of(chunk);
  // The messages that this tick's tasks need, in four turns: activations from even stages, then
  // from odd stages, and then gradients in the same order.
  std::array<std::vector<std::pair<int, ScheduledTask>>, 4> turns;
  std::vector<ScheduledTask> work;
  const auto collect = [&](const Round& round) {
    for (const ScheduledTask& task : round.tasks) {
      work.push_back(task);
      const int source = source_of(task, length(stage_of));
      if (source >= 0)
        turns[(task.phase == Phase::Forward ? 0 : 2) + (stage_of[source] % 2)].emplace_back(source,
                                                                                            task);
    }
  };
  const auto sender_of = [&](const auto& need) { return stage_of[need.first]; };
  const auto issue = [&] {
    for (auto& turn : turns) {
      if (!std::ranges::is_sorted(turn, {}, sender_of)) std::ranges::sort(turn, {}, sender_of);
      for (const auto& [source, task] : turn) add_message(schedule, stage_of, source, task);
      turn.clear();
    }
    for (const ScheduledTask& task : work) schedule[stage_of[task.chunk]].push_back(task);
    work.clear();
  };
  for_each_tick(stages, collect, issue);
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
