#include "program/instruction.hpp"

#include <algorithm>
#include <cmath>

namespace tp_plan {
namespace {

bool in_other_turns(const Access& one, const Access& other) {
  BufferRef turned = one.ref;
  turned.turn = other.ref.turn;
  return one.ref != other.ref && turned == other.ref &&
         std::max(one.bytes, other.bytes) <= one.ref.shard_bytes;
}

}  // namespace

std::int64_t Collective::source_bytes() const {
  if (routing) return chunk_bytes() * (returns ? routing->held_rows : routing->sent_rows);
  const bool chunked =
      kind == CommKind::ReduceScatter || kind == CommKind::AllToAll || kind == CommKind::Scatter;
  return chunk_bytes() * (chunked ? group.size() : 1);
}

std::int64_t Collective::destination_bytes() const {
  if (routing)
    return chunk_bytes() * (returns ? routing->sent_rows * routing->expert_tp : routing->held_rows);
  const bool chunked =
      kind == CommKind::AllGather || kind == CommKind::AllToAll || kind == CommKind::Gather;
  return chunk_bytes() * (chunked ? group.size() : 1);
}

int Peer::of(int rank) const {
  if (turn != 0) {
    const int place = ring.coordinate(rank);
    return rank + ((((place + turn) % ring.size) - place) * ring.stride);
  }
  const int difference = second.coordinate(rank) - first.coordinate(rank);
  return rank + (difference * (first.stride - second.stride)) + offset;
}

Transfer pass_on(RankStride ring, BufferRef from, BufferRef into, std::int64_t bytes) {
  return {Message{{.ring = ring, .turn = 1}, from, bytes},
          Message{{.ring = ring, .turn = ring.size - 1}, into, bytes}};
}

std::vector<Access> accesses_of(const Action& action, const Mesh& mesh) {
  std::vector<Access> accesses;
  const auto add = [&](const Operand& operand, bool reads, bool writes) {
    const std::int64_t bytes = largest_shard_bytes(operand.layout, mesh);
    accesses.push_back({operand.ref, bytes * (operand.later_half_below ? 2 : 1), reads, writes});
  };
  const auto read_counts = [&](const Routing* routing) {
    if (routing != nullptr) accesses.push_back({routing->counts, routing->counts_bytes(), true});
  };
  const auto* kernel = std::get_if<Kernel>(&action);
  accesses.reserve(kernel != nullptr ? kernel->inputs.size() + kernel->outputs.size() + 1 : 3);
  if (kernel != nullptr) {
    read_counts(kernel->routing.get());
    for (const Operand& input : kernel->inputs) add(input, true, false);
    for (const Operand& output : kernel->outputs) add(output, output.accumulate, true);
  } else if (const auto* collective = std::get_if<Collective>(&action)) {
    read_counts(collective->routing.get());
    accesses.push_back({collective->source, collective->source_bytes(), true, false});
    accesses.push_back({collective->destination, collective->destination_bytes(), false, true});
  } else if (const auto* reservation = std::get_if<Reservation>(&action)) {
    for (const Operand& kept : reservation->keeps) add(kept, true, false);
    for (const Operand& taken : reservation->takes) add(taken, false, true);
  } else {
    const auto& [send, receive, usage] = std::get<Transfer>(action);
    if (send) accesses.push_back({send->buffer, send->bytes, true, false});
    if (receive) accesses.push_back({receive->buffer, receive->bytes, false, true});
  }
  return accesses;
}

bool uses_buffer(const Action& action, int buffer) {
  bool uses = false;
  for_each_buffer(action,
                  [&](const BufferRef& ref, bool, bool) { uses = uses || ref.buffer == buffer; });
  return uses;
}

bool conflict(const Action& first, const Action& second, const Mesh& mesh) {
  bool in_same_turn = false;
  bool across_turns = false;
  for_each_buffer(first, [&](const BufferRef& one, bool, bool writes) {
    for_each_buffer(second, [&](const BufferRef& other, bool, bool other_writes) {
      if (one.same_copy(other) && (writes || other_writes))
        (one.turn == other.turn ? in_same_turn : across_turns) = true;
    });
  });
  if (in_same_turn || !across_turns) return in_same_turn;
  // Only here do the sizes matter.
  const std::vector<Access> others = accesses_of(second, mesh);
  return std::ranges::any_of(accesses_of(first, mesh), [&](const Access& one) {
    return std::ranges::any_of(others, [&](const Access& other) {
      return one.ref.same_copy(other.ref) && (one.writes || other.writes) &&
             !in_other_turns(one, other);
    });
  });
}

std::vector<int> peers_of(const Action& action, int rank) {
  std::vector<int> peers;
  if (const auto* collective = std::get_if<Collective>(&action)) {
    peers = collective->group.members(rank);
  } else if (const auto* transfer = std::get_if<Transfer>(&action)) {
    for (const auto& message : {transfer->send, transfer->receive}) {
      if (message && std::ranges::count(peers, message->peer.of(rank)) == 0)
        peers.push_back(message->peer.of(rank));
    }
  }
  std::erase(peers, rank);
  return peers;
}

double wire_share(CommKind kind, int ranks) {
  if (kind == CommKind::Broadcast || kind == CommKind::Reduce || kind >= CommKind::SendReceive)
    return 1;
  return (kind == CommKind::AllReduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

std::int64_t wire_bytes(const Collective& collective) {
  const auto bytes =
      static_cast<double>(std::max(collective.source_bytes(), collective.destination_bytes()));
  return std::llround(bytes * wire_share(collective.kind, collective.group.size()));
}

std::int64_t wire_bytes(const Transfer& transfer, int rank) {
  return transfer.send && transfer.send->peer.of(rank) != rank ? transfer.send->bytes : 0;
}

std::string_view action_name(const Action& action) {
  if (const auto* kernel = std::get_if<Kernel>(&action)) return name_of(kernel->kind);
  if (std::holds_alternative<Reservation>(action)) return "reserve";
  const auto* collective = std::get_if<Collective>(&action);
  return name_of(collective != nullptr ? collective->kind : CommKind::SendReceive);
}

}  // namespace tp_plan
