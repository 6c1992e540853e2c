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

/// What a body adds to the live bytes: at its peak, and once it has ended.
struct BodyEffect {
  BytesByKind peak{};
  BytesByKind net{};
  std::int64_t peak_bytes = 0;
};

int communicator_count(const Role& role) {
  std::set<Group> groups;
  for (const CountedStep& counted : counted_steps(role)) {
    if (!counted.step->communicates()) continue;
    const auto* collective = std::get_if<Collective>(&counted.step->action);
    groups.insert(collective != nullptr ? collective->group : Group{});  // messages share one
  }
  return length(groups);
}

}  // namespace

MemoryCurve::MemoryCurve(const Role& role, const BodyRanges& ranges)
    : role_(role), growth_(role.bodies.size()) {
  std::vector<BodyEffect> effects(role.bodies.size());
  std::vector<std::vector<Phase>> last_use(role.buffers.size());  // of each copy
  for (int body = 0; body < length(role.bodies); ++body) {
    for (const LiveRange& range : ranges[body]) {
      std::vector<Phase>& phases = last_use[range.copy.buffer];
      phases.resize(role.buffers[range.copy.buffer].copies);
      phases[range.copy.copy] = std::max(phases[range.copy.copy], role.bodies[body].phase);
    }
  }
  for (int body = 0; body < length(role.bodies); ++body) {
    std::size_t steps = 0;
    for (const Loop& loop : role.bodies[body].loops) steps += loop.count * loop.steps.size();
    std::vector<BytesByKind> changes(steps + 1);
    for (const LiveRange& range : ranges[body]) {
      const Buffer& buffer = role.buffers[range.copy.buffer];
      if (!range.read_first) changes[range.first][ordinal(buffer.kind)] += buffer.bytes;
      if (buffer.region == Region::Scratch ||
          last_use[range.copy.buffer][range.copy.copy] == role.bodies[body].phase) {
        changes[range.end][ordinal(buffer.kind)] -= buffer.bytes;
      }
    }
    BodyEffect& effect = effects[body];
    growth_[body].reserve(changes.size());
    for (const BytesByKind& change : changes) {
      effect.net = effect.net + change;
      growth_[body].push_back(total(effect.net));
      if (growth_[body].back() <= effect.peak_bytes) continue;
      effect.peak = effect.net;
      effect.peak_bytes = growth_[body].back();
    }
    most_growth_.push_back(effect.peak_bytes);
  }
  BytesByKind live{};
  for (const Buffer& buffer : role.buffers) {
    if (buffer.region == Region::Persistent)
      live[ordinal(buffer.kind)] += buffer.bytes * buffer.copies;
  }
  // Schedules are long, so only the total is followed. The kinds are added up for the peak alone.
  std::int64_t bytes = total(live);
  std::int64_t highest = 0;
  int peak_entry = -1;
  at_entry_.reserve(role.schedule.size());
  for (const ScheduleEntry& entry : role.schedule) {
    const BodyEffect& effect = effects[entry.body];
    if (bytes + effect.peak_bytes > highest) {
      highest = bytes + effect.peak_bytes;
      peak_entry = length(at_entry_);
    }
    at_entry_.push_back(bytes);
    bytes += growth_[entry.body].back();
  }
  if (peak_entry < 0) return;
  for (int entry = 0; entry < peak_entry; ++entry)
    live = live + effects[role.schedule[entry].body].net;
  peak_ = live + effects[role.schedule[peak_entry].body].peak;
}

std::int64_t MemoryCurve::live_bytes(int entry, std::int64_t position) const {
  return at_entry_[entry] + growth_[role_.schedule[entry].body][position];
}

std::int64_t MemoryCurve::most_bytes(int entry, double from, double to) const {
  const int body = role_.schedule[entry].body;
  if (from <= 0 && to >= 1) return at_entry_[entry] + most_growth_[body];
  const std::vector<std::int64_t>& growth = growth_[body];
  const auto at = [&](double share) {
    return growth.begin() +
           static_cast<std::ptrdiff_t>(std::clamp(share, 0.0, 1.0) * (length(growth) - 1));
  };
  return at_entry_[entry] + *std::max_element(at(from), at(to) + 1);
}

StageMemory stage_memory(const Role& role, const BodyRanges& ranges, const Cluster& cluster) {
  const BytesByKind peak = MemoryCurve(role, ranges).peak();
  if (cluster.target) return under_allocator(role, peak, communicator_count(role), cluster);
  const DeviceSpec& device = cluster.device;
  const std::int64_t overhead =
      device.context_bytes + (communicator_count(role) * device.communicator_bytes);
  return {total(peak), role.arena_bytes(), role.arena_bytes() + overhead, peak,
          device.memory_bytes};
}

}  // namespace tp_plan
