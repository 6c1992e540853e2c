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
  const auto* kernel = std::get_if<Kernel>(&action);
  std::vector<Access> accesses;
  accesses.reserve(kernel != nullptr ? kernel->inputs.size() + kernel->outputs.size() + 1 : 3);
  for_each_access(
      action,
      [&](const Operand& operand) {
        return largest_shard_bytes(operand.layout, mesh) * (operand.later_half_below ? 2 : 1);
      },
      [&](const Access& access) { accesses.push_back(access); });
  return accesses;
}

bool uses_buffer(const Action& action, int buffer) {
  bool uses = false;
  for_each_buffer(action, [&](const BufferRef& ref, bool) { uses = uses || ref.buffer == buffer; });
  return uses;
}

bool conflict(const std::vector<Access>& first, const std::vector<Access>& second) {
  return std::ranges::any_of(first, [&](const Access& one) {
    return std::ranges::any_of(second, [&](const Access& other) {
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
