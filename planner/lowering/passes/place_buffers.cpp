#include "planner/lowering/passes/place_buffers.hpp"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "core/arithmetic.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {
namespace {

/// Gives each claim the lowest free place. Claims come in order of their first use.
class FirstFit {
 public:
  /// There are at most so many claims, and none ends after `last`.
  FirstFit(std::size_t claims, std::int64_t last) : leaving_(last + 1, -1) {
    constexpr std::size_t kUsualGaps = 16;
    tenants_.reserve(claims);
    gaps_.reserve(kUsualGaps);
    gaps_.emplace_back(0, std::numeric_limits<std::int64_t>::max());
  }

  std::int64_t claim(std::int64_t bytes, std::int64_t first, std::int64_t end) {
    for (; now_ <= first; ++now_) {
      for (int tenant = leaving_[now_]; tenant >= 0; tenant = tenants_[tenant].next)
        release({tenants_[tenant].start, tenants_[tenant].stop});
    }
    const auto gap = std::ranges::find_if(
        gaps_, [&](const Place& free) { return free.second - free.first >= bytes; });
    const std::int64_t start = std::exchange(gap->first, gap->first + bytes);
    if (gap->first == gap->second) gaps_.erase(gap);
    if (bytes > 0) {
      tenants_.emplace_back(start, start + bytes, std::exchange(leaving_[end], length(tenants_)));
    }
    high_water_ = std::max(high_water_, start + bytes);
    return start;
  }

  [[nodiscard]] std::int64_t high_water() const { return high_water_; }

 private:
  using Place = std::pair<std::int64_t, std::int64_t>;  // start and stop
  struct Tenant {
    std::int64_t start;
    std::int64_t stop;
    int next;  // another that leaves at the same time, or -1
  };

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

  std::vector<Tenant> tenants_;
  std::vector<int> leaving_;  // by time, a tenant that leaves then, or -1
  std::int64_t now_ = 0;      // all that left earlier are gone
  std::vector<Place> gaps_;   // by address
  std::int64_t high_water_ = 0;
};

/// Moves each buffer that one task writes and another reads into an activation slot. Buffers that
/// the same tasks use share a slot.
void assign_slots(StageProgram& stage_program, const TaskRanges& tasks) {
  for (const LiveRange& range : std::views::join(tasks)) {
    if (range.read_first) stage_program.buffers[range.copy.buffer].region = Region::ActivationSlot;
  }
  // Few lists of users differ, so each is kept once, and a buffer has its number.
  struct Users {
    std::vector<int> tasks;
    int longer = -1;  // the latest list that adds a task to this one
    int slot = -1;
  };
  std::vector<Users> lists(1);
  std::vector<int> list_of(stage_program.buffers.size());
  const auto ends_in = [&](int list, int task) {
    return list > 0 && lists[list].tasks.back() == task;
  };
  for (int task = 0; task < length(tasks); ++task) {
    for (const LiveRange& range : tasks[task]) {
      int& own = list_of[range.copy.buffer];
      if (stage_program.buffers[range.copy.buffer].region != Region::ActivationSlot ||
          ends_in(own, task))
        continue;
      if (!ends_in(lists[own].longer, task)) {
        lists[own].longer = length(lists);
        lists.push_back({lists[own].tasks});
        lists.back().tasks.push_back(task);
      }
      own = lists[own].longer;
    }
  }
  for (int index = 0; index < length(stage_program.buffers); ++index) {
    Buffer& buffer = stage_program.buffers[index];
    if (buffer.region != Region::ActivationSlot) continue;
    if (buffer.kind == MemoryKind::Workspace) buffer.kind = MemoryKind::Activations;
    Users& users = lists[list_of[index]];
    if (users.slot < 0) {
      users.slot = length(stage_program.activation_slots);
      stage_program.activation_slots.push_back({users.tasks});
    }
    buffer.activation_slot = users.slot;
  }
}

/// Places the scratch buffers, last task first. The last micro-batch's backward task repeats the
/// usual one with more instructions, so the offsets chosen for it suit the usual one too.
void place_scratch(StageProgram& stage_program, const TaskRanges& tasks) {
  constexpr std::int64_t kUnplaced = -1;
  for (Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Scratch) buffer.offsets.assign(buffer.copies, kUnplaced);
  }
  for (const std::vector<LiveRange>& ranges : std::views::reverse(tasks)) {
    if (ranges.empty()) continue;
    FirstFit scratch(ranges.size(), std::ranges::max_element(ranges, {}, &LiveRange::end)->end);
    for (const LiveRange& range : ranges) {
      Buffer& buffer = stage_program.buffers[range.copy.buffer];
      if (buffer.region != Region::Scratch) continue;
      std::int64_t& offset = buffer.offsets[range.copy.copy];
      if (offset == kUnplaced) offset = scratch.claim(buffer.bytes, range.first, range.end);
    }
    stage_program.scratch_bytes = std::max(stage_program.scratch_bytes, scratch.high_water());
  }
}

}  // namespace

void place_slots(StageProgram& stage_program, int micro_batches) {
  // Slots of very different sizes get separate areas, or the small ones would fragment the gaps
  // that large ones leave.
  constexpr std::int64_t kSizeRatio = 6;
  std::vector<std::vector<int>> users;
  std::vector<std::int64_t> sizes;
  for (ActivationSlot& slot : stage_program.activation_slots) {
    users.push_back(slot.tasks);
    sizes.push_back(slot.bytes);
    slot.offsets.assign(micro_batches, 0);
  }
  const std::vector<SlotLife> lives = slot_lives(stage_program.schedule, users, micro_batches);
  stage_program.activation_slots_bytes = 0;
  std::ranges::sort(sizes, std::greater<>());
  for (auto largest = sizes.begin(); largest != sizes.end();) {
    const std::int64_t most = *largest;
    const std::int64_t least = most / kSizeRatio;
    FirstFit area(lives.size(), length(stage_program.schedule));
    for (const SlotLife& life : lives) {
      ActivationSlot& slot = stage_program.activation_slots[life.activation_slot];
      if (slot.bytes >= least && slot.bytes <= most)
        slot.offsets[life.micro_batch] =
            stage_program.activation_slots_bytes + area.claim(slot.bytes, life.first, life.end);
    }
    stage_program.activation_slots_bytes += area.high_water();
    largest = std::find_if(largest, sizes.end(), [&](std::int64_t size) { return size < least; });
  }
}

TaskRanges place_scratch_buffers(StageProgram& stage_program) {
  TaskRanges tasks = live_ranges(stage_program);
  assign_slots(stage_program, tasks);
  place_scratch(stage_program, tasks);
  return tasks;
}

TaskRanges place_buffers(StageProgram& stage_program, int micro_batches) {
  TaskRanges tasks = place_scratch_buffers(stage_program);
  for (Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Scratch) continue;
    std::int64_t& lasting =
        buffer.region == Region::Host ? stage_program.host_bytes : stage_program.persistent_bytes;
    std::int64_t& used = buffer.region == Region::ActivationSlot
                             ? stage_program.activation_slots[buffer.activation_slot].bytes
                             : lasting;
    buffer.offsets.resize(buffer.copies);
    for (std::int64_t& offset : buffer.offsets) {
      offset = used;
      used += buffer.bytes;
    }
  }
  place_slots(stage_program, micro_batches);
  return tasks;
}

}  // namespace tp_plan
