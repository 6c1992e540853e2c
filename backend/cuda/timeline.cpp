#include "backend/cuda/timeline.hpp"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "backend/cuda/checks.hpp"
#include "backend/runtime/device.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan::cuda {
namespace {

bool is_done(cudaError_t status, std::string_view call) {
  if (status == cudaErrorNotReady) return false;
  check(status, call);
  return true;
}

}  // namespace

void Timeline::serve(const StageProgram& stage_program) {
  const std::vector<CountedInstruction> all = counted_instructions(stage_program);
  timers_ = all.size();
  std::int64_t instructions = 0;
  for (const CountedInstruction& counted : all) {
    // Communication streams are urgent, because a collective that queues behind computation holds
    // up the other GPUs.
    while (length(streams_) <= counted.instruction->stream)
      streams_.push_back(make_stream(/*urgent=*/true));
    instructions += counted.task->decodes() ? 0 : counted.calls;
  }
  awaited_.clear();
  for (const Task& task : stage_program.tasks) {
    for (const Loop& loop : task.loops) {
      for (const Instruction& instruction : loop.instructions) {
        for (const int earlier : instruction.waits) awaited_.insert(&loop.instructions[earlier]);
      }
    }
  }
  while (std::ssize(events_) < 2 * instructions) events_.push_back(make_event());
  const std::scoped_lock lock(mutex_);
  intervals_.reserve(instructions);
  issued_instructions_ = earlier_instructions_ = 0;
}

cudaEvent_t Timeline::record(int index) {
  if (order_.used_events == events_.size()) events_.push_back(make_event());
  cudaEvent_t event = events_.at(order_.used_events++).get();
  check(cudaEventRecord(event, stream(index)), "cudaEventRecord");
  return event;
}

void Timeline::follow(cudaEvent_t event) const {
  check(cudaStreamWaitEvent(current_stream(), event, 0), "cudaStreamWaitEvent");
}

bool Timeline::follow_join() {
  bool waits = false;
  for (int other = 0; other < length(streams_); ++other) {
    cudaEvent_t& joined = order_.joined[current_][other];
    if (other == current_ || joined == order_.latest_at_join[other]) continue;
    joined = order_.latest_at_join[other];
    follow(joined);
    waits = true;
  }
  return waits;
}

void Timeline::begin_instruction(const Instruction& instruction) {
  if (abandoned_) throw RankAbandoned();
  nvtxRangePushA(instruction.label.c_str());
  current_ = instruction.stream;
  is_awaited_ = awaited_.contains(&instruction);
  const bool waits = follow_join() || !instruction.waits.empty();
  for (const int earlier : instruction.waits) follow(order_.ends[earlier]);
  if (!times()) return;
  // An event costs the GPU about as much as a small kernel, so one kernel's end event is also the
  // next one's start event.
  cudaEvent_t latest = order_.latest[current_];
  start_ = !waits && !instruction.communicates() && latest != nullptr ? latest : record(current_);
}

void Timeline::end_instruction(int timer, int instructions) {
  cudaEvent_t end = order_.ends.emplace_back(times() || is_awaited_ ? record(current_) : nullptr);
  order_.has_work_since_latest[current_] = end == nullptr;
  if (end != nullptr) order_.latest[current_] = end;
  nvtxRangePop();
  if (outside_capture_) return;
  const std::scoped_lock lock(mutex_);
  issued_instructions_ += instructions;
  if (times()) intervals_.push_back({start_, end, timer, issued_instructions_});
}

/// The join is lazy: each stream waits for the others only when it next has work.
void Timeline::join_streams() {
  if (order_.ends.empty()) return;
  order_.ends.clear();
  for (int index = 0; index < length(streams_); ++index) {
    if (std::exchange(order_.has_work_since_latest[index], false))
      order_.latest[index] = record(index);
  }
  order_.latest_at_join = order_.latest;
  if (is_timed_ || outside_capture_) return;
  const std::scoped_lock lock(mutex_);
  intervals_.push_back({nullptr, order_.latest[current_], 0, issued_instructions_});
}

void Timeline::begin_capture() {
  outside_capture_ = std::exchange(order_, {.used_events = order_.used_events});
  order_.latest[kComputeStream] = record(kComputeStream);
  order_.latest_at_join = order_.latest;
}

void Timeline::join_captured() {
  return_to_compute();
  follow_join();
}

/// A captured event has become an edge of the graph, and is free to be recorded again.
void Timeline::end_capture() {
  if (outside_capture_) order_ = std::move(*outside_capture_);
  outside_capture_.reset();
}

std::vector<double> Timeline::take_timers() {
  wait_for_all();
  std::vector<double> seconds(timers_);
  for (const Interval& interval : intervals_) {
    if (interval.start == nullptr) continue;
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, interval.start, interval.end),
          "cudaEventElapsedTime");
    seconds[interval.timer] += 1e-3 * milliseconds;
  }
  order_ = {};
  const std::scoped_lock lock(mutex_);
  earlier_instructions_ = issued_instructions_;
  intervals_.clear();
  finished_intervals_ = 0;
  return seconds;
}

void Timeline::wait_for(cudaStream_t stream) const {
  wait_until([=] { return is_done(cudaStreamQuery(stream), "work on the GPU"); });
}

void Timeline::wait_until(const std::function<bool()>& is_over) const {
  constexpr int kPollsWithoutSleep = 1000;
  for (int polls = 0; !is_over();) {
    if (abandoned_) throw RankAbandoned();
    if (check_health_) check_health_();
    if (polls < kPollsWithoutSleep) {
      ++polls;
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
}

void Timeline::wait_for_all() const {
  for (const Stream& stream : streams_) wait_for(stream.get());
}

bool Timeline::is_idle() const {
  return !abandoned_ && std::ranges::all_of(streams_, [](const Stream& stream) {
    return cudaStreamQuery(stream.get()) == cudaSuccess;
  });
}

std::int64_t Timeline::finished_instructions() {
  const std::scoped_lock lock(mutex_);
  // An error counts as no progress here. The rank's own thread reports it.
  while (finished_intervals_ < intervals_.size() &&
         cudaEventQuery(intervals_[finished_intervals_].end) == cudaSuccess) {
    ++finished_intervals_;
  }
  return finished_intervals_ == 0 ? earlier_instructions_
                                  : intervals_[finished_intervals_ - 1].instructions_so_far;
}

}  // namespace tp_plan::cuda
