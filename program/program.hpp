#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "program/generation.hpp"
#include "program/instruction.hpp"
#include "program/model_io.hpp"

namespace tp_plan {

enum class MemoryKind : std::uint8_t {
  Weights,
  Gradients,
  Optimizer,
  Activations,
  Logits,
  Workspace,
  KvCache,
};
constexpr auto enum_names(MemoryKind) {
  return name_list("weights", "gradients", "optimizer", "activations", "logits", "workspace",
                   "kv_cache");
}

/// The three parts of a rank's arena, in order, and what it keeps in the host's memory.
enum class Region : std::uint8_t {
  Persistent,      // filled before the first step, with zeros unless a table says otherwise
  ActivationSlot,  // passes from one task to another, for one micro-batch
  Scratch,         // lives inside one task
  Host,            // lasts as Persistent does; a kernel reaches it over the host's link
};

constexpr bool is_lasting(Region region) {
  return region == Region::Persistent || region == Region::Host;
}

/// What selects one of a buffer's copies.
enum class Indexing : std::uint8_t { Layer, MicroBatch, None };

constexpr std::int64_t kBufferAlignment = 256;

struct Buffer {
  std::string name;
  MemoryKind kind = MemoryKind::Workspace;
  Region region = Region::Scratch;
  std::int64_t bytes = 0;  // of one copy, aligned, on the rank with the largest shard
  Indexing indexing = Indexing::Layer;
  int copies = 1;
  int continues_in = -1;  // the buffer whose first copy serves as the copy after this buffer's last
  int activation_slot = -1;
  std::vector<std::int64_t> offsets{};  // of each copy within its region or activation slot
};

/// A set of buffers that the same tasks use, such as the activations that a forward task saves for
/// its backward task. Each micro-batch has its own instance, which is live from the first of those
/// tasks to the last.
struct ActivationSlot {
  std::vector<int> tasks;
  std::int64_t bytes = 0;
  std::vector<std::int64_t> offsets{};  // of each micro-batch's set within the region
};

struct BufferCopy {
  int buffer = -1;
  int copy = 0;

  friend auto operator<=>(const BufferCopy&, const BufferCopy&) = default;
};

/// The instructions of one block, run for consecutive layers. All streams join after each layer.
struct Loop {
  std::string block;
  int count = 1;
  int first_layer = 0;
  bool reversed = false;
  std::vector<Instruction> instructions{};

  int first_copy = 0;  // above 0 if the loop skips the first layers of a run

  /// The layer, counted from `first_layer`, that a round of the loop works on.
  [[nodiscard]] int layer_at(int round) const {
    return first_copy + (reversed ? count - 1 - round : round);
  }
};

/// In the order in which a micro-batch passes through a chunk of layers.
enum class Phase : std::uint8_t {
  Prepare,
  ReceiveTokens,
  ReceiveInput,
  Forward,
  SendOutput,
  SendTokens,
  ReceiveGradient,
  Backward,
  SendGradient,
  WeightGradient,
  Reduce,
  Update
};
constexpr auto enum_names(Phase) {
  return name_list("prepare", "receive_tokens", "receive_input", "forward", "send_output",
                   "send_tokens", "receive_gradient", "backward", "send_gradient",
                   "weight_gradient", "reduce", "update");
}

struct Task {
  Phase phase{};
  std::vector<Loop> loops{};
  int chunk = 0;
  Pass pass = Pass::Training;

  /// Whether this task is one decode step of a micro-batch. A GPU runs it as one CUDA graph.
  [[nodiscard]] bool decodes() const { return pass == Pass::Decode && phase == Phase::Forward; }
};

/// How an entry of a schedule is bound to the next one.
enum class Tie : std::uint8_t {
  None,
  Before,  // they are one piece of work, whose results are sent only once it has ended
  Beside,  // a forward and a backward pass that take turns within each layer
};

struct ScheduleEntry {
  int task = 0;
  int micro_batch = 0;
  Tie tie = Tie::None;
};

/// How the stages of a training step pass their messages.
enum class Messaging : std::uint8_t {
  InTurn,      // each message blocks both of its ends
  Batched,     // as InTurn, but a stage posts all messages between two tasks at once
  Overlapped,  // a message leaves once its data is ready, and holds up only the task that reads it
};

struct ParameterEntry {
  std::string name;
  TensorLayout layout;
  std::int64_t start = 0;  // of the rank's shard in its bucket, in elements
  CheckpointView view;
  int first_layer = 0;
  Initial initial{};
  double deviation = 0;
  bool is_optional = false;  // a checkpoint may lack it
};

/// Parameters of one layer, stored back to back. Each operand covers either the whole bucket, or
/// this rank's ZeRO shard of it.
struct BucketEntry {
  std::vector<ParameterEntry> parameters;
  std::int64_t elements = 0;
  Operand weight;
  Operand master;  // fp32; the weight itself unless the model computes in fewer bits
  std::optional<Operand> gradient;  // the reduced gradient; frozen parameters have none
  RankStride zero_group{};
  bool is_duplicate = false;       // it holds tied weights that an earlier stage also has
  std::vector<Operand> moments{};  // the optimizer's, each laid out as `master` is
};

struct InputEntry {
  std::string name;
  InputKind kind{};
  Operand operand;
  int batch_dim = -1;
  int seq_dim = -1;
  std::int64_t range = 0;  // ids are below this
  int ahead = 0;           // each token or label is that of so many positions later
  bool is_label = false;   // only losses read it
};

/// The tensor that the loss reads. Its buffer is complete when `instruction` of the last loop of
/// `task` begins.
struct OutputEntry {
  Operand operand;
  int instruction = 0;
  int batch_dim = -1;
  BufferRef labels{};  // the input that it is scored against, if any
  int task = 0;
  int seq_dim = -1;
  /// With a chunked loss `operand` has no buffer, and these hold its positions in turn. Each is
  /// complete when the kernel RowMax reads it.
  std::vector<Operand> chunks{};
  std::int64_t chunk_positions = 0;  // of each cp rank
};

/// What the ranks of one pipeline stage run. They differ only in which shards they hold.
struct StageProgram {
  std::vector<Buffer> buffers;
  std::vector<ActivationSlot> activation_slots;
  std::vector<Task> tasks;
  std::vector<ScheduleEntry> schedule;

  std::int64_t persistent_bytes = 0;
  std::int64_t activation_slots_bytes = 0;
  std::int64_t scratch_bytes = 0;
  std::int64_t host_bytes = 0;
  std::int64_t library_bytes = 0;  // what another framework holds on the device beside its tensors

  std::vector<BucketEntry> buckets;
  std::vector<InputEntry> inputs;
  std::optional<OutputEntry> output;
  std::optional<BufferRef> loss;
  std::optional<BufferRef> balancing_loss;  // with its weight; `loss` does not include it
  std::optional<BufferRef> squared_gradient_norm;
  std::optional<Operand> lengths;         // [slots, kLengthFields]
  std::optional<Operand> sampled_tokens;  // [depths, slots, output_len, kSampleFields]

  [[nodiscard]] std::int64_t arena_bytes() const {
    return persistent_bytes + activation_slots_bytes + scratch_bytes;
  }
  [[nodiscard]] BufferCopy resolve(const BufferRef& ref, int layer, int micro_batch) const {
    const Buffer& buffer = buffers[ref.buffer];
    if (buffer.indexing == Indexing::None) return {ref.buffer, 0};
    if (buffer.indexing == Indexing::MicroBatch) return {ref.buffer, micro_batch};
    const int copy = layer + ref.layer_shift;
    if (copy == buffer.copies && buffer.continues_in >= 0) return {buffer.continues_in, 0};
    return {ref.buffer, copy};
  }
  /// The offset in the arena, or for Region::Host in the rank's memory on the host.
  [[nodiscard]] std::int64_t address(BufferCopy copy, int micro_batch) const;
  /// The first task of this phase.
  [[nodiscard]] const Task& task(Phase phase) const;
};

/// One training step of a plan, or one generation: the one thing that is priced, checked and
/// executed.
struct Program {
  Mesh mesh;
  std::vector<StageProgram> stage_programs;
  int ranks_per_stage = 1;  // consecutive ranks that share a stage
  int micro_batches = 1;
  int stages = 1;
  RankStride attention_ring{};  // its ranks hold each sequence in zigzag order
  std::optional<Generation> generation{};
  /// Groups that are opened along with the Program's own, for other Programs on the same ranks.
  std::set<Group> spare_groups{};
  Messaging messaging = Messaging::InTurn;

  [[nodiscard]] int ranks() const { return stages * mesh.size(); }

  [[nodiscard]] int stage_of(int rank) const {
    return rank / ranks_per_stage % static_cast<int>(stage_programs.size());
  }
  [[nodiscard]] const StageProgram& stage_program_of(int rank) const {
    return stage_programs[stage_of(rank)];
  }
};

/// An instruction, and how often one training step runs it.
struct CountedInstruction {
  const Instruction* instruction;
  std::int64_t calls;
  const Task* task;
};

/// All instructions of the stage, ordered by task, loop and position.
std::vector<CountedInstruction> counted_instructions(const StageProgram& stage_program);

/// The groups of all collectives, in an order that every rank agrees on.
std::set<Group> collective_groups(const Program& program);

}  // namespace tp_plan
