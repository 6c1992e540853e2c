#include "simulator/liveness.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"

namespace tp_plan {

std::vector<std::pair<int, int>> concurrent_instructions(const Loop& loop) {
  if (std::ranges::count(loop.instructions, kComputeStream, &Instruction::stream) ==
      length(loop.instructions))
    return {};
  // A vector clock: how many of each stream's instructions are known to have ended.
  using Clock = std::array<int, kMaxStreams>;
  std::array<Clock, kMaxStreams> known{};
  std::array<std::vector<int>, kMaxStreams> issued;
  std::vector<Clock> after;
  after.reserve(loop.instructions.size());
  std::vector<std::pair<int, int>> pairs;
  issued[kComputeStream].reserve(loop.instructions.size());
  for (int index = 0; index < length(loop.instructions); ++index) {
    const Instruction& instruction = loop.instructions[index];
    Clock& clock = known[instruction.stream];
    for (int stream = 0; stream < kMaxStreams; ++stream) {
      for (const int awaited : instruction.waits)
        clock[stream] = std::max(clock[stream], after[awaited][stream]);
      for (int i = clock[stream]; i < length(issued[stream]); ++i) {
        pairs.emplace_back(issued[stream][i], index);
      }
    }
    issued[instruction.stream].push_back(index);
    ++clock[instruction.stream];
    after.push_back(clock);
  }
  return pairs;
}

std::vector<LiveRange> live_ranges(const StageProgram& stage_program, const Task& task) {
  constexpr std::size_t kBuffersEach = 3;
  struct BufferUse {
    int position;
    BufferRef ref;
    bool reads;
  };
  std::vector<BufferUse> uses;
  std::vector<LiveRange> ranges;
  // When a buffer is first used, it gets one entry of `range_of` for each of its copies.
  // `stretches` says where those entries begin.
  std::vector<int> stretches(stage_program.buffers.size(), -1);
  std::vector<int> range_of;
  std::int64_t start = 0;
  for (const Loop& loop : task.loops) {
    std::vector<int> settled(loop.instructions.size());
    std::iota(settled.begin(), settled.end(), 1);
    for (const auto& [earlier, later] : concurrent_instructions(loop)) settled[earlier] = later + 1;
    uses.clear();
    uses.reserve(kBuffersEach * loop.instructions.size());
    for (int position = 0; position < length(loop.instructions); ++position) {
      for_each_buffer(loop.instructions[position].action, [&](const BufferRef& ref, bool reads) {
        if (!is_lasting(stage_program.buffers[ref.buffer].region))
          uses.push_back({position, ref, reads});
      });
    }
    if (ranges.empty()) ranges.reserve(uses.size());
    for (int round = 0; round < loop.count; ++round, start += length(loop.instructions)) {
      for (const auto& [position, ref, reads] : uses) {
        const BufferCopy copy = stage_program.resolve(ref, loop.layer_at(round), 0);
        int& stretch = stretches[copy.buffer];
        if (stretch < 0) {
          stretch = length(range_of);
          range_of.resize(stretch + stage_program.buffers[copy.buffer].copies, -1);
        }
        int& index = range_of[stretch + copy.copy];
        if (index < 0) {
          index = length(ranges);
          ranges.push_back({copy, start + position, 0, &loop.instructions[position], reads});
        }
        ranges[index].end = std::max(ranges[index].end, start + settled[position]);
      }
    }
  }
  return ranges;
}

TaskRanges live_ranges(const StageProgram& stage_program) {
  TaskRanges ranges;
  ranges.reserve(stage_program.tasks.size());
  for (const Task& task : stage_program.tasks) ranges.push_back(live_ranges(stage_program, task));
  return ranges;
}

std::int64_t scratch_extent(const StageProgram& stage_program, const Loop& loop) {
  std::int64_t extent = 0;
  for (const Instruction& instruction : loop.instructions) {
    for_each_buffer(instruction.action, [&](const BufferRef& ref, bool) {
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
        lives.push_back({slot, micro_batch, index});
      }
      lives[life].end = index + 1;
    }
  }
  return lives;
}

}  // namespace tp_plan
