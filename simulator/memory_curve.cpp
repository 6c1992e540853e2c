#include "simulator/memory_curve.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/arithmetic.hpp"
#include "simulator/allocator.hpp"

namespace tp_plan {
namespace {

std::int64_t total(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
}

BytesByKind operator+(BytesByKind left, const BytesByKind& right) {
  std::ranges::transform(left, right, left.begin(), std::plus<>());
  return left;
}

/// What a task adds to the live bytes: at its peak, and once it has ended.
struct TaskEffect {
  BytesByKind peak{};
  BytesByKind net{};
  std::int64_t peak_bytes = 0;
};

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

MemoryCurve::MemoryCurve(const StageProgram& stage_program, const TaskRanges& ranges)
    : stage_program_(stage_program), growth_(stage_program.tasks.size()) {
  std::vector<TaskEffect> effects(stage_program.tasks.size());
  std::vector<std::vector<Phase>> last_use(stage_program.buffers.size());  // of each copy
  for (int task = 0; task < length(stage_program.tasks); ++task) {
    for (const LiveRange& range : ranges[task]) {
      std::vector<Phase>& phases = last_use[range.copy.buffer];
      phases.resize(stage_program.buffers[range.copy.buffer].copies);
      phases[range.copy.copy] = std::max(phases[range.copy.copy], stage_program.tasks[task].phase);
    }
  }
  for (int task = 0; task < length(stage_program.tasks); ++task) {
    std::size_t instructions = 0;
    for (const Loop& loop : stage_program.tasks[task].loops)
      instructions += loop.count * loop.instructions.size();
    std::vector<BytesByKind> changes(instructions + 1);
    for (const LiveRange& range : ranges[task]) {
      const Buffer& buffer = stage_program.buffers[range.copy.buffer];
      if (!range.read_first) changes[range.first][ordinal(buffer.kind)] += buffer.bytes;
      if (buffer.region == Region::Scratch ||
          last_use[range.copy.buffer][range.copy.copy] == stage_program.tasks[task].phase) {
        changes[range.end][ordinal(buffer.kind)] -= buffer.bytes;
      }
    }
    TaskEffect& effect = effects[task];
    growth_[task].reserve(changes.size());
    for (const BytesByKind& change : changes) {
      effect.net = effect.net + change;
      growth_[task].push_back(total(effect.net));
      if (growth_[task].back() <= effect.peak_bytes) continue;
      effect.peak = effect.net;
      effect.peak_bytes = growth_[task].back();
    }
    most_growth_.push_back(effect.peak_bytes);
  }
  BytesByKind live{};
  for (const Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Persistent)
      live[ordinal(buffer.kind)] += buffer.bytes * buffer.copies;
  }
  // Schedules are long, so only the total is followed. The kinds are added up for the peak alone.
  std::int64_t bytes = total(live);
  std::int64_t highest = 0;
  int peak_entry = -1;
  at_entry_.reserve(stage_program.schedule.size());
  for (const ScheduleEntry& entry : stage_program.schedule) {
    const TaskEffect& effect = effects[entry.task];
    if (bytes + effect.peak_bytes > highest) {
      highest = bytes + effect.peak_bytes;
      peak_entry = length(at_entry_);
    }
    at_entry_.push_back(bytes);
    bytes += growth_[entry.task].back();
  }
  if (peak_entry < 0) return;
  for (int entry = 0; entry < peak_entry; ++entry)
    live = live + effects[stage_program.schedule[entry].task].net;
  peak_ = live + effects[stage_program.schedule[peak_entry].task].peak;
}

std::int64_t MemoryCurve::live_bytes(int entry, std::int64_t position) const {
  return at_entry_[entry] + growth_[stage_program_.schedule[entry].task][position];
}

std::int64_t MemoryCurve::most_bytes(int entry, double from, double to) const {
  const int task = stage_program_.schedule[entry].task;
  if (from <= 0 && to >= 1) return at_entry_[entry] + most_growth_[task];
  const std::vector<std::int64_t>& growth = growth_[task];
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
