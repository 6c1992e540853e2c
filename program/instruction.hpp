#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "program/kernel.hpp"

namespace tp_plan {

/// Names a logical buffer from inside a loop over layers.
struct BufferRef {
  int buffer = -1;
  int layer_shift = 0;      // 1 for the copy that belongs to the layer after this one
  std::int64_t offset = 0;  // in bytes
  // The buffer may be cut into one part of `shard_bytes` for each rank of `shards`. A rank then
  // uses part (its coordinate + `turn`) modulo their number. With `turn` 1, for example, each rank
  // uses the part of the next rank.
  std::int64_t shard_bytes = 0;
  RankStride shards{};
  int turn = 0;
  bool on_host = false;  // the buffer lies in Region::Host

  [[nodiscard]] std::int64_t offset_on(int rank) const {
    return offset + (shard_bytes * ((shards.coordinate(rank) + turn) % shards.size));
  }
  [[nodiscard]] bool same_copy(const BufferRef& other) const {
    return buffer == other.buffer && layer_shift == other.layer_shift;
  }

  friend auto operator<=>(const BufferRef&, const BufferRef&) = default;
};

struct Operand {
  BufferRef ref;
  TensorLayout layout;
  bool accumulate = false;  // for an output: add the result to what the buffer holds
  /// If set, the operand is only half of its buffer. Ranks whose position in the attention ring is
  /// below this value use the later half, and the others use the earlier half.
  std::optional<int> later_half_below{};
};

/// How many rows go to each expert. That is known only at run time, so tensor layouts are sized for
/// the upper bound.
///
/// A rank sends its rows sorted by expert. It also holds the rows that it receives sorted by
/// expert, and within an expert by sender.
struct Routing {
  BufferRef counts;  // int32 [members of the group, experts]
  Group group;       // ep, and within that the ranks that split an expert
  int experts = 1;
  int expert_tp = 1;
  std::int64_t sent_rows = 0;
  std::int64_t held_rows = 0;
  std::int64_t expected_rows = 0;  // the rows expected on the busiest rank, which prices use
  bool on_device = false;          // the kernels read the counts, and the host does not
  /// The experts' popularity is drawn from a Dirichlet distribution with this parameter. With 0,
  /// all are equally popular.
  double concentration = 0;

  /// The first expert of the member at this position in the group.
  [[nodiscard]] int first_expert_of(int member) const {
    return static_cast<int>(std::int64_t{member / expert_tp} * experts * expert_tp / group.size());
  }
  [[nodiscard]] std::int64_t counts_bytes() const {
    return std::int64_t{4} * group.size() * experts;
  }
};

inline Operand accumulating(Operand operand, bool accumulate = true) {
  operand.accumulate = accumulate;
  return operand;
}

struct Kernel {
  KernelKind kind{};
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  KernelOptions options{};
  /// Set for a kernel of experts. Each operand then either consists of the rows that the rank
  /// holds, or has one part for each expert.
  std::shared_ptr<const Routing> routing{};
};

enum class CommKind : std::uint8_t {
  AllReduce,
  AllGather,
  ReduceScatter,
  AllToAll,
  Broadcast,
  Reduce,
  Gather,
  Scatter,
  SendReceive,
  HostCopy,  // between a device and its host's memory; the group is the one rank
};
constexpr auto enum_names(CommKind) {
  return name_list("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast",
                   "reduce", "gather", "scatter", "send_receive", "host_copy");
}

enum class Reduction : std::uint8_t { Sum, Max };

/// What a communication is for. Frameworks differ in how well they overlap each kind with compute.
enum class Purpose : std::uint8_t { Tensor, Context, Experts, Layers, Gradients, Pipeline };

/// How another framework issues an instruction. Signatures for the `native` target leave it out.
struct Usage {
  Purpose purpose = Purpose::Tensor;
  /// FLOPs that it overlaps with, although the Program lists them as separate instructions.
  float cover_flops = 0;
  float share = 1;  // this instruction's share of a fused kernel, whose sizes the signature holds
  bool drops = false;  // fused attention draws a dropout mask

  friend auto operator<=>(const Usage&, const Usage&) = default;
};

/// As in NCCL: equal, contiguous, rank-major chunks. The root is the group's first member.
struct Collective {
  CommKind kind{};
  Group group;
  DType dtype{};
  std::int64_t chunk_elements = 0;
  BufferRef source;
  BufferRef destination;
  Reduction reduction = Reduction::Sum;
  /// If set, this all-to-all dispatches rows, each one chunk long, to their experts. With `returns`
  /// it brings them back instead, as one set of rows from each rank that splits an expert.
  std::shared_ptr<const Routing> routing{};
  bool returns = false;
  Usage usage{};

  [[nodiscard]] std::int64_t chunk_bytes() const {
    return chunk_elements * bytes_per_element(dtype);
  }
  [[nodiscard]] std::int64_t source_bytes() const;
  [[nodiscard]] std::int64_t destination_bytes() const;
};

/// Copies `bytes` from the host's memory to the device's, or back.
inline Collective host_copy(BufferRef from, BufferRef into, std::int64_t bytes, Purpose purpose) {
  Collective copy{CommKind::HostCopy, {}, DType::Byte, bytes, from, into};
  copy.usage = {purpose};
  return copy;
}

/// The other end of a message, as a function of one's own rank: swap the rank's coordinates along
/// `first` and `second`, then add `offset`.
struct Peer {
  RankStride first{};
  RankStride second{};
  int offset = 0;
  /// With an offset: the first and the last rank that such messages join, and the number of ranks
  /// after which they repeat. These tell which links are crossed.
  int first_rank = 0;
  int last_rank = 0;
  int period = 0;
  /// If `turn` is not 0, the peer is instead the rank `turn` places further along `ring`.
  RankStride ring{};
  int turn = 0;

  [[nodiscard]] int of(int rank) const;
  friend bool operator==(const Peer&, const Peer&) = default;
};

struct Message {
  Peer peer;
  BufferRef buffer;
  std::int64_t bytes = 0;
  int tag = 0;  // both ends must agree: equal sizes would hide two swapped messages
};

/// A send, a receive, or both as one group that progresses together.
struct Transfer {
  std::optional<Message> send;
  std::optional<Message> receive;
  Usage usage{};
};

/// Each rank sends `from` to the next in the ring, and receives `into` from the one before.
Transfer pass_on(RankStride ring, BufferRef from, BufferRef into, std::int64_t bytes);

/// Memory that another framework holds although no instruction of the Program computes it, such as
/// a dropout mask that autograd saves. It takes no time. A buffer is live from the reservation that
/// `takes` it to the last instruction that reads or `keeps` it.
struct Reservation {
  std::vector<Operand> takes{};
  std::vector<Operand> keeps{};
};

using Action = std::variant<Kernel, Collective, Transfer, Reservation>;

constexpr int kComputeStream = 0;
constexpr int kCommStream = 1;
constexpr int kReplicaStream = 2;  // for weights and gradients that travel beside a layer's work
constexpr int kMaxStreams = 4;

struct Instruction {
  Action action;
  std::string label{};
  int stream = kComputeStream;
  /// Earlier instructions of the loop, on other streams, that must have ended first.
  std::vector<int> waits{};
  bool is_replayed =
      false;  // another framework has it in a CUDA graph, so the host is not involved

  [[nodiscard]] bool communicates() const {
    return std::holds_alternative<Collective>(action) || std::holds_alternative<Transfer>(action);
  }
};

struct Access {
  BufferRef ref;
  std::int64_t bytes = 0;  // on the rank with the largest shard
  bool reads = false;
  bool writes = false;
};

/// Every buffer that the action touches: inputs first, then outputs.
std::vector<Access> accesses_of(const Action& action, const Mesh& mesh);

/// Calls `visit(ref, reads, writes)` for the same buffers. It is much cheaper, as it finds no
/// sizes.
template <class Visit>
void for_each_buffer(const Action& action, const Visit& visit) {
  if (const auto* kernel = std::get_if<Kernel>(&action)) {
    if (kernel->routing) visit(kernel->routing->counts, true, false);
    for (const Operand& input : kernel->inputs) visit(input.ref, true, false);
    for (const Operand& output : kernel->outputs) visit(output.ref, output.accumulate, true);
  } else if (const auto* collective = std::get_if<Collective>(&action)) {
    if (collective->routing) visit(collective->routing->counts, true, false);
    visit(collective->source, true, false);
    visit(collective->destination, false, true);
  } else if (const auto* reservation = std::get_if<Reservation>(&action)) {
    for (const Operand& kept : reservation->keeps) visit(kept.ref, true, false);
    for (const Operand& taken : reservation->takes) visit(taken.ref, false, true);
  } else {
    const auto& [send, receive, usage] = std::get<Transfer>(action);
    if (send) visit(send->buffer, true, false);
    if (receive) visit(receive->buffer, false, true);
  }
}

bool uses_buffer(const Action& action, int buffer);

/// Whether the order of two instructions matters: one writes memory that the other uses.
bool conflict(const Action& first, const Action& second, const Mesh& mesh);

std::string_view action_name(const Action& action);

/// The other ranks that `rank` exchanges data with in the action.
std::vector<int> peers_of(const Action& action, int rank);

/// What a rank sends in a collective over `ranks` members, by a bandwidth-optimal algorithm, as a
/// share of the larger buffer.
double wire_share(CommKind kind, int ranks);
std::int64_t wire_bytes(const Collective& collective);
std::int64_t wire_bytes(const Transfer& transfer, int rank);

}  // namespace tp_plan
