#include "simulator/memory_curve.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "core/arithmetic.hpp"
#include "simulator/allocator.hpp"
#include "simulator/paired_passes.hpp"

namespace tp_plan {
namespace {

std::int64_t total(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
}

using Passage = std::tuple<int, int, Phase>;

/// Orders a stage's tasks as a micro-batch passes through them: forward through the chunks, and
/// then back.
Passage passage_of(const Task& task) {
  if (task.pass != Pass::Training || task.phase == Phase::Prepare) return {0, 0, task.phase};
  if (task.phase >= Phase::Reduce) return {2, 0, task.phase};
  if (task.phase >= Phase::ReceiveGradient) return {1, -task.chunk, task.phase};
  return {0, task.chunk, task.phase};
}

/// When each task takes and frees its buffers.
class Turnover {
 public:
  Turnover(const StageProgram& stage_program, const TaskRanges& ranges)
      : stage_program_(stage_program), ranges_(ranges), last_use_(stage_program, {}) {
    for (int task = 0; task < length(ranges); ++task) {
      const Passage passage = passage_of(stage_program.tasks[task]);
      for (const LiveRange& range : ranges[task])
        last_use_[range.copy] = std::max(last_use_[range.copy], passage);
    }
  }

  /// What the task has added to the live bytes at each of its instructions, and once it has ended.
  std::vector<std::int64_t> growth(int task) {
    std::size_t instructions = 0;
    for (const Loop& loop : stage_program_.tasks[task].loops)
      instructions += loop.count * loop.instructions.size();
    std::vector<std::int64_t> changes(instructions + 1);
    for_each_change(task, [&](std::int64_t position, MemoryKind, std::int64_t bytes) {
      changes[position] += bytes;
    });
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return changes;
  }

  /// Adds that growth at one position to `live`, so many times.
  void add_growth(int task, std::int64_t until, int times, BytesByKind& live) {
    for_each_change(task, [&](std::int64_t position, MemoryKind kind, std::int64_t bytes) {
      if (position <= until) live[ordinal(kind)] += times * bytes;
    });
  }

 private:
  template <class Visit>
  void for_each_change(int task, const Visit& visit) {
    const Passage passage = passage_of(stage_program_.tasks[task]);
    for (const LiveRange& range : ranges_[task]) {
      const Buffer& buffer = stage_program_.buffers[range.copy.buffer];
      if (!range.read_first) visit(range.first, buffer.kind, buffer.bytes);
      if (buffer.region == Region::Scratch || last_use_[range.copy] == passage)
        visit(range.end, buffer.kind, -buffer.bytes);
    }
  }

  const StageProgram& stage_program_;
  const TaskRanges& ranges_;
  CopyTable<Passage> last_use_;
};

/// The lane of each step in a round of the stretch.
std::vector<int> lanes_of_steps(const Task& forward, const Task& backward, const Stretch& stretch) {
  const auto [ahead, back] = stretch.loops;
  std::vector<int> lanes;
  if (back < 0) {
    lanes.assign(forward.loops[ahead].instructions.size(), kForwardLane);
  } else if (ahead < 0) {
    lanes.assign(backward.loops[back].instructions.size(), kBackwardLane);
  } else {
    std::ranges::transform(take_turns(forward.loops[ahead], backward.loops[back]),
                           std::back_inserter(lanes), &PairedStep::lane);
  }
  return lanes;
}

/// The lane of each instruction of a forward pass beside a backward pass, with loops unrolled.
std::vector<int> lanes_in_pair(const Task& forward, const Task& backward) {
  std::vector<int> all;
  for (const Stretch& stretch : pair_layers(forward, backward)) {
    const std::vector<int> lanes = lanes_of_steps(forward, backward, stretch);
    for (int round = 0; round < stretch.rounds; ++round)
      all.insert(all.end(), lanes.begin(), lanes.end());
  }
  return all;
}

/// The same for a whole backward pass, in which each layer's weight gradients follow at once.
std::vector<int> lanes_in_backward(const Task& inputs, const Task& weights) {
  std::vector<std::pair<const Loop*, int>> waiting;  // with their layers, the next one last
  for (const Loop& loop : weights.loops) {
    for (int round = 0; round < loop.count; ++round)
      waiting.emplace_back(&loop, loop.first_layer + loop.layer_at(round));
  }
  std::ranges::reverse(waiting);
  std::vector<int> lanes;
  const auto follow = [&] {
    lanes.insert(lanes.end(), waiting.back().first->instructions.size(), 1);
    waiting.pop_back();
  };
  for (const Loop& loop : inputs.loops) {
    for (int round = 0; round < loop.count; ++round) {
      lanes.insert(lanes.end(), loop.instructions.size(), 0);
      if (!waiting.empty() && waiting.back().first->block == loop.block &&
          waiting.back().second == loop.first_layer + loop.layer_at(round))
        follow();
    }
  }
  while (!waiting.empty()) follow();
  return lanes;
}

/// Whether the entry and the next one work through their layers together.
bool shares_layers(const StageProgram& stage_program, int entry) {
  const ScheduleEntry& own = stage_program.schedule[entry];
  if (own.tie != Tie::Before) return own.tie == Tie::Beside;
  return stage_program.tasks[stage_program.schedule[entry + 1].task].phase == Phase::WeightGradient;
}

int communicator_count(const StageProgram& stage_program) {
  std::set<Group> groups;
  for (const CountedInstruction& counted : counted_instructions(stage_program)) {
    if (!counted.instruction->communicates()) continue;
    const auto* collective = std::get_if<Collective>(&counted.instruction->action);
    if (collective != nullptr && collective->kind == CommKind::HostCopy) continue;
    // All point-to-point messages share one communicator.
    groups.insert(collective != nullptr ? collective->group : Group{});
  }
  return length(groups);
}

StageMemory in_arena(const StageProgram& stage_program, const BytesByKind& peak,
                     const DeviceSpec& device) {
  const std::int64_t overhead =
      device.context_bytes + (communicator_count(stage_program) * device.communicator_bytes);
  return {total(peak), stage_program.arena_bytes(), stage_program.arena_bytes() + overhead, peak,
          device.memory_bytes};
}

}  // namespace

MemoryCurve::MemoryCurve(const StageProgram& stage_program, const TaskRanges& ranges) {
  Turnover turnover(stage_program, ranges);
  for (int task = 0; task < length(ranges); ++task) {
    const std::vector<std::int64_t>& growth = growth_.emplace_back(turnover.growth(task));
    const auto most = std::ranges::max_element(growth);
    peaks_.push_back(*most > 0 ? Peak{*most, {most - growth.begin(), -1}} : Peak{});
  }
  BytesByKind live{};
  for (const Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Persistent)
      live[ordinal(buffer.kind)] += buffer.bytes * buffer.copies;
  }
  // Schedules are long, so only the total is followed. The kinds are added up for the peak alone.
  const std::vector<ScheduleEntry>& schedule = stage_program.schedule;
  std::map<std::array<int, 2>, int> pairs;
  std::int64_t bytes = total(live);
  std::int64_t highest = 0;
  int peak_entry = -1;
  at_entry_.reserve(schedule.size());
  rows_.reserve(schedule.size());
  while (rows_.size() < schedule.size()) {
    const int entry = length(rows_);
    rows_.push_back(schedule[entry].task);
    if (shares_layers(stage_program, entry)) {
      const auto [known, is_new] = pairs.try_emplace({rows_.back(), schedule[entry + 1].task});
      if (is_new) known->second = add_pair(stage_program, known->first);
      rows_.back() = known->second;
      rows_.push_back(known->second + 1);
    }
    if (bytes + peaks_[rows_[entry]].bytes > highest) {
      highest = bytes + peaks_[rows_[entry]].bytes;
      peak_entry = entry;
    }
    while (at_entry_.size() < rows_.size()) at_entry_.push_back(bytes);
    bytes += growth_[rows_.back()].back();
  }
  if (peak_entry < 0) return;
  std::vector<int> runs(ranges.size());
  for (int entry = 0; entry < peak_entry; ++entry) ++runs[schedule[entry].task];
  for (int task = 0; task < length(runs); ++task) {
    if (runs[task] > 0) turnover.add_growth(task, length(growth_[task]), runs[task], live);
  }
  for (int lane = 0; lane < 2; ++lane) {
    const std::int64_t position = peaks_[rows_[peak_entry]].positions[lane];
    if (position >= 0) turnover.add_growth(schedule[peak_entry + lane].task, position, 1, live);
  }
  peak_ = live;
}

int MemoryCurve::add_pair(const StageProgram& stage_program, std::array<int, 2> tasks) {
  const Task& first = stage_program.tasks[tasks[0]];
  const Task& second = stage_program.tasks[tasks[1]];
  std::array<std::vector<std::int64_t>, 2> rows;
  std::array<std::int64_t, 2> grown{};
  Peak peak;
  const auto advance = [&](int lane) {
    grown[lane] = growth_[tasks[lane]][rows[lane].size()];
    rows[lane].push_back(grown[0] + grown[1]);
    if (rows[lane].back() > peak.bytes)
      peak = {rows[lane].back(), {std::ssize(rows[0]) - 1, std::ssize(rows[1]) - 1}};
  };
  std::ranges::for_each(first.phase == Phase::Forward ? lanes_in_pair(first, second)
                                                      : lanes_in_backward(first, second),
                        advance);
  // A row's last place is the end of its task.
  advance(0);
  advance(1);
  for (std::vector<std::int64_t>& row : rows) {
    growth_.push_back(std::move(row));
    peaks_.push_back(peak);
  }
  return length(growth_) - 2;
}

std::int64_t MemoryCurve::live_bytes(int entry, std::int64_t position) const {
  return at_entry_[entry] + growth_[rows_[entry]][position];
}

std::int64_t MemoryCurve::most_bytes(int entry, double from, double to) const {
  if (from <= 0 && to >= 1) return at_entry_[entry] + peaks_[rows_[entry]].bytes;
  const std::vector<std::int64_t>& growth = growth_[rows_[entry]];
  const auto at = [&](double share) {
    return growth.begin() +
           static_cast<std::ptrdiff_t>(std::clamp(share, 0.0, 1.0) * (length(growth) - 1));
  };
  return at_entry_[entry] + *std::max_element(at(from), at(to) + 1);
}

StageMemory stage_memory(const StageProgram& stage_program, const TaskRanges& ranges,
                         Platform platform) {
  const BytesByKind peak = MemoryCurve(stage_program, ranges).peak();
  const DeviceSpec& device = platform.cluster.device;
  StageMemory memory =
      platform.target.traits.static_arena
          ? in_arena(stage_program, peak, device)
          : under_allocator(stage_program, peak, communicator_count(stage_program), platform);
  memory.host_bytes = stage_program.host_bytes;
  memory.host_capacity_bytes = device.host.usable_bytes();
  // A CPU rank's own memory is the host's.
  if (device.kind == DeviceKind::Cpu)
    memory.host_capacity_bytes = std::max<std::int64_t>(0, memory.spare_bytes());
  return memory;
}

}  // namespace tp_plan
