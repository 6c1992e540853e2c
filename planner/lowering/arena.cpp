#include "planner/lowering/arena.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include <limits>
#include <queue>
#include <utility>
#include "core/arithmetic.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {
namespace {

/// Gives each claim the lowest free place. Claims come in order of their first use.
class FirstFit {
 public:
  std::int64_t claim(std::int64_t bytes, std::int64_t first, std::int64_t end) {
    for (; !tenants_.empty() && tenants_.top().first <= first; tenants_.pop())
      release(tenants_.top().second);
    const auto gap = std::ranges::find_if(
        gaps_, [&](const Place& free) { return free.second - free.first >= bytes; });
    const std::int64_t start = std::exchange(gap->first, gap->first + bytes);
    if (gap->first == gap->second) gaps_.erase(gap);
    if (bytes > 0) tenants_.emplace(end, Place{start, start + bytes});
    high_water_ = std::max(high_water_, start + bytes);
    return start;
  }

  [[nodiscard]] std::int64_t high_water() const { return high_water_; }

 private:
  using Place = std::pair<std::int64_t, std::int64_t>;  // start and stop
  using Tenant = std::pair<std::int64_t, Place>;        // with the time at which it leaves

  void release(Place place) {
    auto next = std::ranges::upper_bound(gaps_, place);
    if (next->first == place.second) {
      next->first = place.first;
    } else {
      next = gaps_.insert(next, place);
    }
    if (next == gaps_.begin() || std::prev(next)->second != place.first) return;
    std::prev(next)->second = next->second;
    gaps_.erase(next);
  }

  std::priority_queue<Tenant, std::vector<Tenant>, std::greater<>> tenants_;
  std::vector<Place> gaps_ = {{0, std::numeric_limits<std::int64_t>::max()}};  // by address
  std::int64_t high_water_ = 0;
};

/// A buffer that a body finds written must outlast the body that wrote it.
void assign_frames(Role& role, const BodyRanges& bodies) {
  for (const LiveRange& range : std::views::join(bodies)) {
    if (range.read_first) role.buffers[range.copy.buffer].region = Region::Frame;
  }
  std::vector<std::vector<int>> users(role.buffers.size());
  for (int body = 0; body < length(bodies); ++body) {
    for (const LiveRange& range : bodies[body]) {
      if (role.buffers[range.copy.buffer].region != Region::Frame) continue;
      std::vector<int>& own = users[range.copy.buffer];
      if (own.empty() || own.back() != body) own.push_back(body);
    }
  }
  std::map<std::vector<int>, int> frames;
  for (int index = 0; index < length(role.buffers); ++index) {
    Buffer& buffer = role.buffers[index];
    if (buffer.region != Region::Frame) continue;
    if (buffer.kind == MemoryKind::Workspace) buffer.kind = MemoryKind::Activations;
    const auto [entry, is_new] = frames.try_emplace(users[index], length(role.frames));
    if (is_new) role.frames.push_back({users[index]});
    buffer.frame = entry->second;
  }
}

/// Frames of very different sizes get areas of their own, or the small ones would split the gaps
/// that large ones leave.
void place_frames(Role& role, int micro_batches) {
  constexpr std::int64_t kSizeRatio = 6;
  std::vector<std::vector<int>> users;
  std::vector<std::int64_t> sizes;
  for (Frame& frame : role.frames) {
    users.push_back(frame.bodies);
    sizes.push_back(frame.bytes);
    frame.offsets.assign(micro_batches, 0);
  }
  const std::vector<FrameLife> lives = frame_lives(role.schedule, users, micro_batches);
  std::ranges::sort(sizes, std::greater<>());
  for (auto largest = sizes.begin(); largest != sizes.end();) {
    const std::int64_t most = *largest;
    const std::int64_t least = most / kSizeRatio;
    FirstFit area;
    for (const FrameLife& life : lives) {
      Frame& frame = role.frames[life.frame];
      if (frame.bytes >= least && frame.bytes <= most)
        frame.offsets[life.micro_batch] =
            role.frames_bytes + area.claim(frame.bytes, life.first, life.end);
    }
    role.frames_bytes += area.high_water();
    largest = std::find_if(largest, sizes.end(), [&](std::int64_t size) { return size < least; });
  }
}

/// A body that repeats an earlier one with more steps is placed first, and the earlier one follows
/// it.
void place_scratch(Role& role, const BodyRanges& bodies) {
  constexpr std::int64_t kUnplaced = -1;
  for (Buffer& buffer : role.buffers) {
    if (buffer.region == Region::Scratch) buffer.offsets.assign(buffer.copies, kUnplaced);
  }
  for (const std::vector<LiveRange>& ranges : std::views::reverse(bodies)) {
    FirstFit scratch;
    for (const LiveRange& range : ranges) {
      Buffer& buffer = role.buffers[range.copy.buffer];
      std::int64_t& offset = buffer.offsets[range.copy.copy];
      if (offset == kUnplaced) offset = scratch.claim(buffer.bytes, range.first, range.end);
    }
    role.scratch_bytes = std::max(role.scratch_bytes, scratch.high_water());
  }
}

}  // namespace

void place_in_arena(Role& role, int micro_batches) {
  const BodyRanges bodies = live_ranges(role);
  assign_frames(role, bodies);
  for (Buffer& buffer : role.buffers) {
    if (buffer.region == Region::Scratch) continue;
    std::int64_t& used =
        buffer.region == Region::Frame ? role.frames[buffer.frame].bytes : role.persistent_bytes;
    buffer.offsets.resize(buffer.copies);
    for (std::int64_t& offset : buffer.offsets) {
      offset = used;
      used += buffer.bytes;
    }
  }
  place_frames(role, micro_batches);
  place_scratch(role, bodies);
}

}  // namespace tp_plan
