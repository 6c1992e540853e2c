#include "backend/threads/thread_communicator.hpp"

#include <algorithm>

namespace tp_plan {

std::int64_t ThreadCommunicator::run(const Collective& collective, const std::byte* source,
                                     std::byte* destination) {
  MeetingPlace::Team& team = place_.team(collective.group, rank_);
  place_.seat(rank_).source = source;
  place_.seat(rank_).destination = destination;
  device_.wait_for_stream();
  place_.meet(team, rank_);
  const std::int64_t moved = do_own_part(collective, team.members);
  device_.wait_for_stream();
  place_.meet(team, rank_);
  return moved;
}

std::int64_t ThreadCommunicator::do_own_part(const Collective& collective,
                                             std::span<const int> members) {
  const std::int64_t own = collective.group.position(rank_);
  const std::int64_t size = std::ssize(members);
  const std::int64_t elements = collective.chunk_elements;
  const std::int64_t bytes = collective.chunk_bytes();
  const auto copy = [&](std::int64_t from, std::int64_t from_chunk, std::int64_t to,
                        std::int64_t to_chunk) {
    device_.copy(place_.seat(members[to]).destination + (to_chunk * bytes),
                 place_.seat(members[from]).source + (from_chunk * bytes), bytes);
    return from == to ? 0 : bytes;
  };
  switch (collective.kind) {
    case CommKind::AllReduce:
    case CommKind::Reduce: {
      // Each member reduces its own slice, so the source and the destination may be the same
      // buffer.
      const std::int64_t first = own * elements / size;
      const std::int64_t count = ((own + 1) * elements / size) - first;
      const bool to_all = collective.kind == CommKind::AllReduce;
      reduce(collective, members, first, count, to_all ? members : members.first(1), first);
      const std::int64_t writes = to_all ? size - 1 : std::min<std::int64_t>(own, 1);
      return (size - 1 + writes) * count * bytes_per_element(collective.dtype);
    }
    case CommKind::ReduceScatter:
      reduce(collective, members, own * elements, elements, members.subspan(own, 1), 0);
      return (size - 1) * bytes;
    case CommKind::AllGather:
    case CommKind::AllToAll:
      for (std::int64_t from = 0; from < size; ++from)
        copy(from, collective.kind == CommKind::AllToAll ? own : 0, own, from);
      return (size - 1) * bytes;
    case CommKind::Broadcast: return copy(0, 0, own, 0);
    case CommKind::Gather: return copy(own, 0, 0, own);
    case CommKind::Scatter: return copy(0, own, own, 0);
    case CommKind::HostCopy:
    case CommKind::SendReceive: break;
  }
  fail_invariant("a transfer was issued as a collective");
}

void ThreadCommunicator::reduce(const Collective& collective, std::span<const int> members,
                                std::int64_t first, std::int64_t count,
                                std::span<const int> receivers, std::int64_t destination_first) {
  const std::int64_t width = bytes_per_element(collective.dtype);
  PeerReduction reduction{collective.reduction, collective.dtype, count};
  for (const int member : members)
    reduction.sources.push_back(place_.seat(member).source + (first * width));
  for (const int receiver : receivers)
    reduction.destinations.push_back(place_.seat(receiver).destination +
                                     (destination_first * width));
  device_.reduce(reduction);
}

std::int64_t ThreadCommunicator::run(const UnevenExchange& exchange, const std::byte* source,
                                     std::byte* destination) {
  MeetingPlace::Team& team = place_.team(exchange.group, rank_);
  place_.seat(rank_).source = source;
  place_.seat(rank_).sent = exchange.sent;
  device_.wait_for_stream();
  place_.meet(team, rank_);
  const int own = exchange.group.position(rank_);
  // How many of each member's pieces have been read.
  std::vector<std::size_t> taken(team.members.size());
  for (const Piece& piece : exchange.received) {
    const MeetingPlace::Seat& theirs = place_.seat(team.members[piece.member]);
    std::size_t& next = taken[piece.member];
    while (theirs.sent.at(next).member != own) ++next;
    device_.copy(destination + piece.offset, theirs.source + theirs.sent[next++].offset,
                 piece.bytes);
  }
  device_.wait_for_stream();
  place_.meet(team, rank_);
  return exchange.wire_bytes(rank_);
}

std::int64_t ThreadCommunicator::run(const Transfer& transfer, const std::byte* source,
                                     std::byte* destination) {
  MeetingPlace::Seat& own = place_.seat(rank_);
  device_.wait_for_stream();
  if (transfer.send) {
    const int receiver = transfer.send->peer.of(rank_);
    own.source = source;
    own.sending_to = receiver;
    place_.wake(receiver);
  }
  if (transfer.receive) {
    const int sender = transfer.receive->peer.of(rank_);
    MeetingPlace::Seat& theirs = place_.seat(sender);
    place_.wait_until(rank_, [&] { return theirs.sending_to == rank_; });
    device_.copy(destination, theirs.source, transfer.receive->bytes);
    device_.wait_for_stream();
    theirs.sending_to = -1;
    place_.wake(sender);
  }
  place_.wait_until(rank_, [&] { return own.sending_to < 0; });
  return wire_bytes(transfer, rank_);
}

}  // namespace tp_plan
