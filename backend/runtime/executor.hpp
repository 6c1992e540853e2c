#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <tuple>
#include <vector>

#include "backend/kernel_math/routed_rows.hpp"
#include "backend/runtime/device.hpp"
#include "backend/runtime/schedule_part.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// Locates an instruction that is about to run.
struct InstructionPosition {
  const ScheduleEntry& entry;
  const Loop& loop;
  int layer;  // Counted from the loop's first layer.
  int instruction;
};

/// Walks one rank through a Program.
class Executor {
 public:
  Executor(const Program& program, int rank, Device& device);
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  void connect(Communicator& communicator);

  struct Outcome {
    // The busy time of all calls of each of the stage's `counted_instructions`.
    std::vector<double> seconds;
    std::int64_t bytes_moved = 0;
  };
  using Observer = std::function<void(const InstructionPosition&)>;

  /// One training step or evaluation, or a part of a generation.
  Outcome run(const StepContext& context, const Observer& observer, const SchedulePart& part = {});

  /// A persistent buffer has a copy for each layer or for each micro-batch, and `copy` selects one.
  void write(BufferRef ref, int copy, std::span<const std::byte> host);
  void write(const Operand& operand, int copy, std::span<const float> values);
  [[nodiscard]] std::vector<float> read(BufferRef ref, int layer, int micro_batch, DType dtype,
                                        std::int64_t elements) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const StageProgram& stage_program() const { return stage_program_; }
  /// The end of the highest byte of the arena that an instruction has used.
  [[nodiscard]] std::int64_t high_water_bytes() const { return high_water_; }
  /// The same for its memory on the host.
  [[nodiscard]] std::int64_t host_high_water_bytes() const { return host_high_water_; }
  /// Where the rank is after this many instructions: the step, counted from 1, and the
  /// position in it. Between steps there is no position. Any thread may call this.
  [[nodiscard]] std::pair<int, std::optional<InstructionPosition>> position_after(
      std::int64_t instructions) const;

  /// How many buffers have been written or read. Any thread may ask.
  [[nodiscard]] std::int64_t host_copies() const { return host_copies_; }

 private:
  struct BoundInstruction {
    KernelCall call;  // Communication does not use it.
    int timer = 0;
  };

  struct Recording {
    int number = 0;
    std::int64_t bytes_moved = 0;
  };

  // These return the bytes moved.
  std::int64_t run_task(const SelectedEntry& selected, const Observer& observer, bool is_recorded);
  std::int64_t replay(std::span<const SelectedEntry> entries, Recorder& recorder);

  /// How many of these entries, from the first on, run as one graph.
  [[nodiscard]] std::size_t graph_length(std::span<const SelectedEntry> entries) const;
  [[nodiscard]] std::span<const Loop> loops_of(const SelectedEntry& selected) const;
  [[nodiscard]] std::int64_t instructions_of(std::span<const SelectedEntry> entries) const;
  void read_counts(const Instruction& instruction, const InstructionPosition& position);
  std::int64_t issue(const Instruction& instruction, KernelCall& call,
                     const InstructionPosition& position);
  std::byte* locate(BufferRef ref, std::int64_t bytes, const InstructionPosition& position);

  [[nodiscard]] std::int64_t address(BufferRef ref, int layer, int micro_batch) const;
  [[nodiscard]] std::byte* base_of(BufferRef ref) const { return ref.on_host ? host_ : arena_; }

  int rank_;
  int ring_place_;
  const StageProgram& stage_program_;
  const Program& program_;
  Device& device_;
  Communicator* communicator_ = nullptr;
  std::byte* arena_;
  std::byte* host_;
  /// Indexed by task, loop and instruction.
  std::vector<std::vector<std::vector<BoundInstruction>>> bound_;
  StepContext context_;
  std::map<const Routing*, RoutedRows> routed_;  // Valid for the current iteration of the loop.
  std::vector<bool> suits_graph_;                // by task
  /// Keyed by the first task, its micro-batch, the cached keys, and whether it only evaluates.
  std::map<std::tuple<int, int, std::int64_t, bool>, Recording> recordings_;
  std::int64_t high_water_ = 0;
  std::int64_t host_high_water_ = 0;
  mutable std::atomic<std::int64_t> host_copies_ = 0;
  std::int64_t issued_ = 0;

  mutable std::mutex mutex_;  // Guards changes to the members below.
  std::vector<SelectedEntry> selected_;
  std::int64_t issued_before_ = 0;  // the instructions of earlier runs
  int step_ = 1;
};

}  // namespace tp_plan
