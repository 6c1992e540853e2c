#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#include "tests/cuda/doubles/machine/races.hpp"
#include "tests/cuda/doubles/machine/timing.hpp"

namespace tp_plan::doubles {

enum class Progress : std::uint8_t { Blocked, Started, Finished };

/// Tried until it finishes. It moves its stream's virtual time on.
using Work = std::function<Progress(Nanoseconds& time)>;

struct Stream;

/// What will enqueue each captured call's work, whenever the graph is launched.
struct Capture : std::vector<std::function<void()>> {
  std::vector<std::shared_ptr<Stream>> streams;  // first the one that began the capture
};

struct Stream {
  struct Entry {
    Nanoseconds enqueued_at = 0;
    Work work;
  };

  int id = 0;
  int gpu = 0;
  bool destroyed = false;
  VectorClock clock;  // of the last work enqueued
  Nanoseconds time = 0;
  std::deque<Entry> queue;
  std::shared_ptr<Capture> captured;
};

/// A place in a stream, which the host or another stream can wait for.
struct Mark {
  int gpu = 0;
  VectorClock clock;
  bool reached = false;
  Nanoseconds time = 0;
};

/// Holds stream work back until the host waits, then runs it in a seeded order.
class Scheduler {
 public:
  Scheduler(int gpus, std::uint64_t seed) : gpus_(gpus), random_(seed) {}

  std::shared_ptr<Stream> create_stream(int gpu);
  void enqueue(Stream& stream, const Origin& origin, std::vector<Access> accesses, Work work);
  std::shared_ptr<Mark> mark(Stream& stream);
  /// A mark at the end of each of the GPU's streams, destroyed ones included.
  std::vector<std::shared_ptr<Mark>> mark_all(int gpu);
  void enqueue_wait(Stream& stream, const std::shared_ptr<Mark>& mark);

  /// Runs some work of one stream. False if none can move.
  bool step();
  /// The host has seen this work finish, so it precedes all that any thread enqueues from now on.
  void observe(int gpu, const VectorClock& clock, Nanoseconds time);

  /// For GPUs whose host threads have just met.
  void align_times(const std::vector<int>& gpus);
  void set_stalled(int gpu, bool stalled) { gpus_[gpu].stalled = stalled; }
  /// Grows whenever work is enqueued or moves.
  [[nodiscard]] std::int64_t activity() const { return activity_; }
  std::mt19937_64& random() { return random_; }

 private:
  struct Gpu {
    Nanoseconds host_time = 0;
    bool stalled = false;
    RaceDetector races;
  };

  bool advance(Stream& stream);

  std::vector<Gpu> gpus_;
  std::vector<std::shared_ptr<Stream>> streams_;
  int streams_created_ = 0;
  // Host threads share one clock, as the locks and barriers that order them are invisible here.
  VectorClock host_clock_;
  std::int64_t activity_ = 0;
  std::mt19937_64 random_;
};

}  // namespace tp_plan::doubles
