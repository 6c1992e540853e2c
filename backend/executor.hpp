#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <atomic>
#include <map>
#include "backend/device.hpp"
#include "backend/routed_rows.hpp"
#include "core/program.hpp"

namespace tp_plan {

/// A step that is about to run.
struct StepPosition {
  const ScheduleEntry& entry;
  const Loop& loop;
  int layer;  // counted from the loop's first
  int step;
};

/// Walks one rank through a Program.
class Executor {
 public:
  Executor(const Program& program, int rank, Device& device);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  void connect(Communicator& communicator) { communicator_ = &communicator; }

  struct Outcome {
    std::vector<double> seconds;  // busy, in all calls of each of `counted_steps(role)`
    std::int64_t bytes_moved = 0;
  };
  using Observer = std::function<void(const StepPosition&)>;

  /// One training step, or one pass of a generation.
  Outcome run(const StepContext& context, const Observer& observer, Pass pass = Pass::Training);

  /// `copy` is the layer or the micro-batch, whichever a persistent buffer has copies for.
  void write(BufferRef ref, int copy, std::span<const std::byte> host);
  void write(const Operand& operand, int copy, std::span<const float> values);
  [[nodiscard]] std::vector<float> read(BufferRef ref, int layer, int micro_batch, DType dtype,
                                        std::int64_t elements) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const Role& role() const { return role_; }
  /// The end of the highest byte of the arena that a step has used.
  [[nodiscard]] std::int64_t high_water_bytes() const { return high_water_; }
  /// The training step, from 1, and the place in it that follow this many steps. Any thread may
  /// ask.
  [[nodiscard]] std::pair<std::int64_t, StepPosition> position_after(std::int64_t steps) const;

  /// How many buffers have been written. Any thread may ask.
  [[nodiscard]] std::int64_t writes() const { return writes_; }

 private:
  struct BoundStep {
    KernelCall call;  // unused by communication
    int timer = 0;
  };

  struct Recording {
    int number = 0;
    int steps = 0;
    std::int64_t bytes_moved = 0;
  };

  // These return the bytes moved.
  std::int64_t run_body(const ScheduleEntry& entry, const Observer& observer, bool is_recorded);
  std::int64_t replay_body(const ScheduleEntry& entry, Recorder& recorder);

  [[nodiscard]] bool can_record(const Body& body) const;
  void read_counts(const Step& step, const StepPosition& position);
  std::int64_t issue(const Step& step, KernelCall& call, const StepPosition& position);
  std::byte* locate(BufferRef ref, std::int64_t bytes, const StepPosition& position);

  [[nodiscard]] std::int64_t address(BufferRef ref, int layer, int micro_batch) const;

  int rank_;
  int ring_place_;
  const Role& role_;
  const std::optional<Generation>& generation_;
  Device& device_;
  Communicator* communicator_ = nullptr;
  std::byte* arena_;
  std::vector<std::vector<std::vector<BoundStep>>> bound_;  // by body, loop and step
  StepContext context_;
  std::map<const Routing*, RoutedRows> routed_;                   // in this round of the loop
  std::map<std::pair<int, std::int64_t>, Recording> recordings_;  // by micro-batch and cached keys
  std::int64_t high_water_ = 0;
  std::atomic<std::int64_t> writes_ = 0;
};

}  // namespace tp_plan
