#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_set>
#include <vector>

#include "backend/cuda/handles.hpp"
#include "program/program.hpp"

namespace tp_plan::cuda {

/// A rank's streams, and the events that order and time its instructions. Device documents the
/// calls that they share.
class Timeline {
 public:
  Timeline() { streams_.push_back(make_stream(/*urgent=*/false)); }

  /// Creates all the streams and events of a training step now. A generation creates more as it
  /// needs them. All earlier work must have ended.
  void serve(const StageProgram& stage_program);

  /// Without timing, the only events are those that order the streams, and one for each layer or
  /// graph, which shows progress.
  void set_timed(bool is_timed) { is_timed_ = is_timed; }
  void begin_instruction(const Instruction& instruction);
  void end_instruction(int timer, int instructions = 1);
  void join_streams();
  std::vector<double> take_timers();

  /// Call these just inside a capture of the compute stream. The other streams branch off it, and
  /// `join_captured` leads them back.
  void begin_capture();
  void join_captured();
  void end_capture();

  [[nodiscard]] cudaStream_t stream(int index) const { return streams_.at(index).get(); }
  [[nodiscard]] cudaStream_t current_stream() const { return stream(current_); }
  /// Makes the compute stream the current one.
  cudaStream_t return_to_compute() { return stream(current_ = kComputeStream); }

  /// Waits poll, since a blocked thread could not be told that its peer has failed.
  void wait_until(const std::function<bool()>& is_over) const;
  void wait_for(cudaStream_t stream) const;
  void wait_for_all() const;
  /// `check` is called during waits, and throws if the work can no longer finish.
  void while_waiting(std::function<void()> check) { check_health_ = std::move(check); }
  [[nodiscard]] bool is_idle() const;

  // Any thread may call these, with the rank's GPU current.
  std::int64_t finished_instructions();
  void abandon() { abandoned_ = true; }

 private:
  struct Interval {
    cudaEvent_t start;  // null if it is not timed
    cudaEvent_t end;
    int timer;
    std::int64_t instructions_so_far;  // Counted over all training steps, including this interval.
  };
  using EventPerStream = std::array<cudaEvent_t, kMaxStreams>;

  /// What later instructions must wait for.
  struct Order {
    std::size_t used_events = 0;
    EventPerStream latest{};
    EventPerStream latest_at_join{};
    /// For each stream, the last event of each other stream that it has joined.
    std::array<EventPerStream, kMaxStreams> joined{};
    std::array<bool, kMaxStreams> has_work_since_latest{};
    std::vector<cudaEvent_t> ends{};  // of this round's instructions; null if nothing needs it
  };

  cudaEvent_t record(int index);
  void follow(cudaEvent_t event) const;
  /// Makes the current stream wait for the others' work up to the last join. False if it has.
  bool follow_join();
  [[nodiscard]] bool times() const { return is_timed_ && !outside_capture_; }

  std::vector<Stream> streams_;
  std::vector<Event> events_;
  std::unordered_set<const Instruction*> awaited_;  // by an instruction of another stream
  std::size_t timers_ = 0;

  int current_ = kComputeStream;
  cudaEvent_t start_ = nullptr;
  bool is_awaited_ = false;
  bool is_timed_ = true;
  Order order_;
  std::optional<Order> outside_capture_;

  std::function<void()> check_health_;
  std::atomic<bool> abandoned_ = false;

  std::mutex mutex_;  // Guards changes to the members below.
  std::vector<Interval> intervals_;
  std::size_t finished_intervals_ = 0;
  std::int64_t issued_instructions_ = 0;
  std::int64_t earlier_instructions_ = 0;
};

}  // namespace tp_plan::cuda
