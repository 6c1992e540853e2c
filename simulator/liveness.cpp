#include "simulator/liveness.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/arithmetic.hpp"

namespace tp_plan {

namespace {

template <class Visit>
void for_each_concurrent_pair(const Loop& loop, const Visit& visit) {
  if (std::ranges::count(loop.instructions, kComputeStream, &Instruction::stream) ==
      length(loop.instructions))
    return;
  // A vector clock: how many of each stream's instructions are known to have ended.
  using Clock = std::array<int, kMaxStreams>;
  const int count = length(loop.instructions);
  std::array<Clock, kMaxStreams> known{};
  std::vector<int> issued(std::size_t{kMaxStreams} * count);  // by stream, in order
  std::vector<Clock> after(count);
  for (int index = 0; index < count; ++index) {
    const Instruction& instruction = loop.instructions[index];
    Clock& clock = known[instruction.stream];
    for (int stream = 0; stream < kMaxStreams; ++stream) {
      for (const int awaited : instruction.waits)
        clock[stream] = std::max(clock[stream], after[awaited][stream]);
      for (int i = clock[stream]; i < known[stream][stream]; ++i)
        visit(issued[(stream * count) + i], index);
    }
    issued[(instruction.stream * count) + clock[instruction.stream]++] = index;
    after[index] = clock;
  }
}

/// Its tables have an entry for every buffer, so they are made once for all tasks of a stage.
class RangeFinder {
 public:
  explicit RangeFinder(const StageProgram& stage_program)
      : stage_program_(stage_program),
        latest_use_(stage_program.buffers.size(), -1),
        range_of_(stage_program, -1) {}

  std::vector<LiveRange> ranges_of(const Task& task) {
    ranges_.clear();
    std::int64_t start = 0;
    for (const Loop& loop : task.loops) {
      find_uses(loop);
      for (int round = 0; round < loop.count; ++round, start += length(loop.instructions)) {
        for (const RoundUse& use : uses_) {
          const BufferCopy copy =
              stage_program_.resolve({use.buffer, use.layer_shift}, loop.layer_at(round), 0);
          int& index = range_of_[copy];
          if (index < 0) {
            index = length(ranges_);
            LiveRange& range = ranges_.emplace_back();
            range.copy = copy;
            range.first = start + use.first;
            range.first_instruction = &loop.instructions[use.first];
            range.read_first = use.read_first;
          }
          ranges_[index].end = std::max(ranges_[index].end, start + use.end);
        }
      }
    }
    for (const LiveRange& range : ranges_) range_of_[range.copy] = -1;
    return ranges_;
  }

 private:
  /// The uses of one buffer in a round of a loop.
  struct RoundUse {
    int buffer;
    int layer_shift;
    int first;
    int end;
    bool read_first;
  };

  /// Lists them in order of first use.
  void find_uses(const Loop& loop) {
    settled_.resize(loop.instructions.size());
    std::iota(settled_.begin(), settled_.end(), 1);
    for_each_concurrent_pair(loop, [&](int earlier, int later) { settled_[earlier] = later + 1; });
    uses_.clear();
    for (int position = 0; position < length(loop.instructions); ++position) {
      for_each_buffer(
          loop.instructions[position].action, [&](const BufferRef& ref, bool reads, bool) {
            int& own = latest_use_[ref.buffer];
            if (own >= 0 && uses_[own].layer_shift == ref.layer_shift) {
              uses_[own].end = std::max(uses_[own].end, settled_[position]);
            } else if (!is_lasting(stage_program_.buffers[ref.buffer].region)) {
              own = length(uses_);
              uses_.emplace_back(ref.buffer, ref.layer_shift, position, settled_[position], reads);
            }
          });
    }
    for (const RoundUse& use : uses_) latest_use_[use.buffer] = -1;
  }

  const StageProgram& stage_program_;
  std::vector<int> latest_use_;  // by buffer
  CopyTable<int> range_of_;
  std::vector<int> settled_;  // by instruction, the first that is sure to begin after it has ended
  std::vector<RoundUse> uses_;
  std::vector<LiveRange> ranges_;
};

}  // namespace

std::vector<std::pair<int, int>> concurrent_instructions(const Loop& loop) {
  std::vector<std::pair<int, int>> pairs;
  for_each_concurrent_pair(loop,
                           [&](int earlier, int later) { pairs.emplace_back(earlier, later); });
  return pairs;
}

std::vector<LiveRange> live_ranges(const StageProgram& stage_program, const Task& task) {
  return RangeFinder(stage_program).ranges_of(task);
}

TaskRanges live_ranges(const StageProgram& stage_program) {
  TaskRanges ranges;
  ranges.reserve(stage_program.tasks.size());
  RangeFinder finder(stage_program);
  for (const Task& task : stage_program.tasks) ranges.push_back(finder.ranges_of(task));
  return ranges;
}

std::int64_t scratch_peak(const StageProgram& stage_program, const Task& task) {
  std::vector<std::int64_t> live(1);
  for (const LiveRange& range : live_ranges(stage_program, task)) {
    const Buffer& buffer = stage_program.buffers[range.copy.buffer];
    if (buffer.region != Region::Scratch) continue;
    live.resize(std::max(std::ssize(live), range.end + 1));
    live[range.first] += buffer.bytes;
    live[range.end] -= buffer.bytes;
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return std::ranges::max(live);
}

std::int64_t scratch_extent(const StageProgram& stage_program, const Loop& loop) {
  std::int64_t extent = 0;
  for (const Instruction& instruction : loop.instructions) {
    for_each_buffer(instruction.action, [&](const BufferRef& ref, bool, bool) {
      const Buffer& buffer = stage_program.buffers[ref.buffer];
      if (buffer.region == Region::Scratch)
        extent = std::max(extent, buffer.offsets[0] + buffer.bytes);
    });
  }
  return extent;
}

std::vector<SlotLife> slot_lives(const std::vector<ScheduleEntry>& schedule,
                                 const std::vector<std::vector<int>>& users, int micro_batches) {
  std::vector<std::vector<int>> slots_of;
  for (int slot = 0; slot < length(users); ++slot) {
    for (const int task : users[slot]) {
      slots_of.resize(std::max(length(slots_of), task + 1));
      slots_of[task].push_back(slot);
    }
  }
  std::vector<SlotLife> lives;
  lives.reserve(users.size() * micro_batches);
  std::vector<int> life_of(users.size() * micro_batches, -1);
  for (int index = 0; index < length(schedule); ++index) {
    const auto [task, micro_batch, tie] = schedule[index];
    if (task >= length(slots_of)) continue;
    for (const int slot : slots_of[task]) {
      int& life = life_of[(micro_batch * users.size()) + slot];
      if (life < 0) {
        life = length(lives);
        lives.emplace_back(slot, micro_batch, index);
      }
      lives[life].end = index + 1;
    }
  }
  return lives;
}

}  // namespace tp_plan
