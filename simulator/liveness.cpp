#include "simulator/liveness.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/arithmetic.hpp"

namespace tp_plan {

std::vector<std::pair<int, int>> concurrent_steps(const Loop& loop) {
  // A vector clock: how many of each stream's steps are known to have ended.
  using Clock = std::array<int, kMaxStreams>;
  std::array<Clock, kMaxStreams> known{};
  std::array<std::vector<int>, kMaxStreams> issued;
  std::vector<Clock> after;
  after.reserve(loop.steps.size());
  std::vector<std::pair<int, int>> pairs;
  for (int index = 0; index < length(loop.steps); ++index) {
    const Step& step = loop.steps[index];
    Clock& clock = known[step.stream];
    for (int stream = 0; stream < kMaxStreams; ++stream) {
      for (const int awaited : step.waits)
        clock[stream] = std::max(clock[stream], after[awaited][stream]);
      for (int i = clock[stream]; i < length(issued[stream]); ++i) {
        pairs.emplace_back(issued[stream][i], index);
      }
    }
    issued[step.stream].push_back(index);
    ++clock[step.stream];
    after.push_back(clock);
  }
  return pairs;
}

std::vector<LiveRange> live_ranges(const Role& role, const Body& body) {
  constexpr std::size_t kBuffersEach = 3;
  struct BufferUse {
    int step;
    BufferRef ref;
    bool reads;
  };
  std::vector<BufferUse> uses;
  std::vector<LiveRange> ranges;
  // Each buffer gets its stretch of `range_of` when it is first used.
  std::vector<int> stretches(role.buffers.size(), -1);
  std::vector<int> range_of;
  std::int64_t start = 0;
  for (const Loop& loop : body.loops) {
    std::vector<int> settled(loop.steps.size());
    std::iota(settled.begin(), settled.end(), 1);
    for (const auto& [earlier, later] : concurrent_steps(loop)) settled[earlier] = later + 1;
    uses.clear();
    uses.reserve(kBuffersEach * loop.steps.size());
    for (int step = 0; step < length(loop.steps); ++step) {
      for_each_buffer(loop.steps[step].action, [&](const BufferRef& ref, bool reads) {
        if (role.buffers[ref.buffer].region != Region::Persistent)
          uses.push_back({step, ref, reads});
      });
    }
    for (int round = 0; round < loop.count; ++round, start += length(loop.steps)) {
      for (const auto& [step, ref, reads] : uses) {
        const BufferCopy copy = role.resolve(ref, loop.layer_at(round), 0);
        int& stretch = stretches[copy.buffer];
        if (stretch < 0) {
          stretch = length(range_of);
          range_of.resize(stretch + role.buffers[copy.buffer].copies, -1);
        }
        int& index = range_of[stretch + copy.copy];
        if (index < 0) {
          index = length(ranges);
          ranges.push_back({copy, start + step, 0, &loop.steps[step], reads});
        }
        ranges[index].end = std::max(ranges[index].end, start + settled[step]);
      }
    }
  }
  return ranges;
}

BodyRanges live_ranges(const Role& role) {
  BodyRanges ranges;
  ranges.reserve(role.bodies.size());
  for (const Body& body : role.bodies) ranges.push_back(live_ranges(role, body));
  return ranges;
}

std::int64_t scratch_extent(const Role& role, const Loop& loop) {
  std::int64_t extent = 0;
  for (const Step& step : loop.steps) {
    for_each_buffer(step.action, [&](const BufferRef& ref, bool) {
      const Buffer& buffer = role.buffers[ref.buffer];
      if (buffer.region == Region::Scratch)
        extent = std::max(extent, buffer.offsets[0] + buffer.bytes);
    });
  }
  return extent;
}

std::vector<FrameLife> frame_lives(const std::vector<ScheduleEntry>& schedule,
                                   const std::vector<std::vector<int>>& users, int micro_batches) {
  std::vector<std::vector<int>> frames_of;
  for (int frame = 0; frame < length(users); ++frame) {
    for (const int body : users[frame]) {
      frames_of.resize(std::max(length(frames_of), body + 1));
      frames_of[body].push_back(frame);
    }
  }
  std::vector<FrameLife> lives;
  lives.reserve(users.size() * micro_batches);
  std::vector<int> life_of(users.size() * micro_batches, -1);
  for (int index = 0; index < length(schedule); ++index) {
    const auto [body, micro_batch] = schedule[index];
    if (body >= length(frames_of)) continue;
    for (const int frame : frames_of[body]) {
      int& life = life_of[(micro_batch * users.size()) + frame];
      if (life < 0) {
        life = length(lives);
        lives.push_back({frame, micro_batch, index});
      }
      lives[life].end = index + 1;
    }
  }
  return lives;
}

}  // namespace tp_plan
