#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/runtime/kernel_call.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// Thrown in the ranks that were waiting when another one failed.
struct RankAbandoned : std::exception {};

/// Element-wise results over several ranks' buffers. A destination may be one of the sources.
struct PeerReduction {
  Reduction reduction{};
  DType dtype{};
  std::int64_t elements = 0;
  std::vector<const std::byte*> sources{};
  std::vector<std::byte*> destinations{};
};

/// Records instructions, to issue them again in one call.
class Recorder {
 public:
  Recorder() = default;
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder() = default;

  /// Records the work that `issue` issues, without running it, and returns the recording's number.
  /// `issue` must not wait for the device.
  virtual int record(const std::function<void()>& issue) = 0;
  /// Runs a recording. It counts as `instructions` instructions, and its time is added to `timer`.
  virtual void replay(int recording, int instructions, int timer) = 0;
};

/// One rank's memory, streams and kernels.
class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// Each thread must call this before it issues work.
  virtual void make_current() = 0;
  /// Acquires everything that the rank's instructions will need, and returns its arena with the
  /// persistent region cleared. A further call discards the earlier Program's arena, timers and
  /// count of instructions.
  virtual std::byte* prepare(const Program& program, int rank) = 0;
  /// The rank's Region::Host, which `prepare` has cleared. Kernels and copies take these addresses
  /// as they take the arena's.
  virtual std::byte* host_region() = 0;
  virtual void upload(std::byte* data, std::span<const std::byte> host) = 0;
  /// Waits for all work that has been issued.
  virtual void download(std::span<std::byte> host, const std::byte* data) = 0;

  /// Comes before the instructions of a training step, or of a pass of a generation.
  virtual void begin_step(const StepContext&) {}
  /// Work issued between these two calls runs on the instruction's stream, after the instructions
  /// that it waits for. Its time is added to `timer`.
  virtual void begin_instruction(const Instruction& instruction) = 0;
  virtual void end_instruction(int timer) = 0;
  virtual void launch(const KernelCall& call) = 0;
  /// Ends an iteration of a loop. All later work waits for all earlier work.
  virtual void join_streams() = 0;
  /// Ends a training step: waits for all work, and returns the busy seconds of each timer.
  virtual std::vector<double> take_timers() = 0;

  /// Null on a device where issuing work costs nothing.
  virtual Recorder* recorder() { return nullptr; }

  // These are for ranks that can address each other's arenas, and `copy` is for the host region
  // too. They act on the current instruction's stream.
  virtual void copy(std::byte* destination, const std::byte* source, std::int64_t bytes) = 0;
  virtual void reduce(const PeerReduction& reduction) = 0;
  virtual void wait_for_stream() = 0;

  // Any thread may call these.
  /// How many instructions have ended, over all training steps, up to the first that has not.
  virtual std::int64_t finished_instructions() = 0;
  /// Makes every wait, now and later, throw RankAbandoned.
  virtual void abandon() = 0;
};

/// Bytes of a rank's buffer that go to, or come from, one member of a group.
struct Piece {
  int member = 0;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// An all-to-all with pieces of any size. Any two members must list the pieces between them in the
/// same order.
struct UnevenExchange {
  Group group;
  std::vector<Piece> sent{};
  std::vector<Piece> received{};

  [[nodiscard]] std::int64_t wire_bytes(int rank) const {
    std::int64_t bytes = 0;
    for (const Piece& piece : sent) bytes += piece.member == group.position(rank) ? 0 : piece.bytes;
    return bytes;
  }
};

/// One rank's end of all communication. Each call returns the bytes that crossed to or from others.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  virtual std::int64_t run(const Collective& collective, const std::byte* source,
                           std::byte* destination) = 0;
  virtual std::int64_t run(const Transfer& transfer, const std::byte* source,
                           std::byte* destination) = 0;
  virtual std::int64_t run(const UnevenExchange& exchange, const std::byte* source,
                           std::byte* destination) = 0;

  /// Whether calls only enqueue work, so that a Recorder can take them.
  [[nodiscard]] virtual bool can_be_recorded() const { return false; }
  /// Calls `issue` to replay recorded communication. All ranks of the stage must call it.
  virtual void replay(const std::function<void()>& issue) { issue(); }
};

}  // namespace tp_plan
