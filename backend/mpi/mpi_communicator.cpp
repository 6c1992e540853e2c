#include "backend/mpi/mpi_communicator.hpp"

#include <cstring>

#include "backend/cpu/reduction.hpp"
#include "backend/mpi/checks.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan::mpi {
namespace {

template <DType Type, Reduction Kind>
// NOLINTNEXTLINE(readability-non-const-parameter): MPI sets the signature
void reduce_halves(void* terms, void* totals, int* count, MPI_Datatype* /*type*/) {
  auto* const into = static_cast<std::byte*>(totals);
  reduce_on_host({Kind, Type, *count, {static_cast<const std::byte*>(terms), into}, {into}});
}

template <DType Type, Reduction Kind>
std::pair<const std::pair<DType, Reduction>, MPI_Op> half_operation() {
  MPI_Op operation = MPI_OP_NULL;
  check(MPI_Op_create(reduce_halves<Type, Kind>, /*commute=*/1, &operation), "MPI_Op_create");
  return {{Type, Kind}, operation};
}

}  // namespace

MpiCommunicator::MpiCommunicator(MPI_Comm world, const Program& program, BusyClock& clock)
    : world_(world),
      clock_(clock),
      half_operations_{half_operation<DType::Bf16, Reduction::Sum>(),
                       half_operation<DType::Bf16, Reduction::Max>(),
                       half_operation<DType::Fp16, Reduction::Sum>(),
                       half_operation<DType::Fp16, Reduction::Max>()} {
  check(MPI_Comm_rank(world, &rank_), "MPI_Comm_rank");
  for (const Group& group : collective_groups(program)) {
    check(MPI_Comm_split(world, group.members(rank_).front(), rank_, &groups_[group]),
          "MPI_Comm_split");
  }
}

MpiCommunicator::~MpiCommunicator() {
  if (has_ended()) return;
  // Errors are ignored, because a handle that cannot be freed is released when the process exits.
  for (auto& [group, communicator] : groups_) MPI_Comm_free(&communicator);
  for (auto& [kind, operation] : half_operations_) MPI_Op_free(&operation);
}

MPI_Op MpiCommunicator::operation(const Collective& collective) const {
  if (is_half(collective.dtype))
    return half_operations_.at({collective.dtype, collective.reduction});
  return collective.reduction == Reduction::Sum ? MPI_SUM : MPI_MAX;
}

std::int64_t MpiCommunicator::run(const Collective& collective, const std::byte* source,
                                  std::byte* destination) {
  MPI_Comm group = groups_.at(collective.group);
  MPI_Datatype type = is_half(collective.dtype) ? MPI_UINT16_T : MPI_FLOAT;
  if (collective.dtype == DType::Int32) type = MPI_INT32_T;
  const int count = as_count(collective.chunk_elements);
  const bool is_root = collective.group.position(rank_) == 0;
  const void* const terms = source == destination ? MPI_IN_PLACE : source;
  const std::int64_t own_chunk = collective.group.position(rank_) * collective.chunk_bytes();
  const bool scatters_in_place = source + own_chunk == destination;
  // MPI busy-waits, so without this barrier the wait for the slowest member would count as
  // communication.
  clock_.without_counting([&] { check(MPI_Barrier(group), "MPI_Barrier"); });
  switch (collective.kind) {
    case CommKind::AllReduce:
      check(MPI_Allreduce(terms, destination, count, type, operation(collective), group),
            "MPI_Allreduce");
      break;
    case CommKind::Reduce:
      check(MPI_Reduce(is_root ? terms : source, destination, count, type, operation(collective), 0,
                       group),
            "MPI_Reduce");
      break;
    case CommKind::ReduceScatter:
      check(MPI_Reduce_scatter_block(scatters_in_place ? MPI_IN_PLACE : source,
                                     scatters_in_place ? destination - own_chunk : destination,
                                     count, type, operation(collective), group),
            "MPI_Reduce_scatter_block");
      // In place, MPI leaves the result in the first chunk, and NCCL in the rank's own.
      if (scatters_in_place) std::memmove(destination, source, collective.chunk_bytes());
      break;
    case CommKind::AllGather:
      check(MPI_Allgather(source == destination + own_chunk ? MPI_IN_PLACE : source, count, type,
                          destination, count, type, group),
            "MPI_Allgather");
      break;
    case CommKind::AllToAll:
      check(MPI_Alltoall(source, count, type, destination, count, type, group), "MPI_Alltoall");
      break;
    case CommKind::Broadcast:
      if (is_root) std::memmove(destination, source, collective.chunk_bytes());
      check(MPI_Bcast(destination, count, type, 0, group), "MPI_Bcast");
      break;
    case CommKind::Gather:
      check(MPI_Gather(source, count, type, destination, count, type, 0, group), "MPI_Gather");
      break;
    case CommKind::Scatter:
      check(MPI_Scatter(source, count, type, destination, count, type, 0, group), "MPI_Scatter");
      break;
    case CommKind::HostCopy:
      fail_invariant("a copy to or from the host was issued as a collective");
    case CommKind::SendReceive: fail_invariant("a transfer was issued as a collective");
  }
  return wire_bytes(collective);
}

std::int64_t MpiCommunicator::run(const UnevenExchange& exchange, const std::byte* source,
                                  std::byte* destination) {
  MPI_Comm group = groups_.at(exchange.group);
  clock_.without_counting([&] { check(MPI_Barrier(group), "MPI_Barrier"); });
  // Messages between two ranks do not overtake each other, so they need no tags.
  std::vector<MPI_Request> requests(exchange.received.size() + exchange.sent.size());
  MPI_Request* next = requests.data();
  for (const auto& [member, offset, bytes] : exchange.received)
    check(MPI_Irecv(destination + offset, as_count(bytes), MPI_BYTE, member, 0, group, next++),
          "MPI_Irecv");
  for (const auto& [member, offset, bytes] : exchange.sent)
    check(MPI_Isend(source + offset, as_count(bytes), MPI_BYTE, member, 0, group, next++),
          "MPI_Isend");
  check(MPI_Waitall(length(requests), requests.data(), MPI_STATUSES_IGNORE), "MPI_Waitall");
  return exchange.wire_bytes(rank_);
}

std::int64_t MpiCommunicator::run(const Transfer& transfer, const std::byte* source,
                                  std::byte* destination) {
  const auto peer = [&](const std::optional<Message>& message) {
    return message ? message->peer.of(rank_) : MPI_PROC_NULL;
  };
  const Message sent = transfer.send.value_or(Message{});
  const Message received = transfer.receive.value_or(Message{});
  const auto exchange = [&](std::int64_t bytes_out, std::int64_t bytes_in) {
    check(MPI_Sendrecv(source, as_count(bytes_out), MPI_BYTE, peer(transfer.send), sent.tag,
                       destination, as_count(bytes_in), MPI_BYTE, peer(transfer.receive),
                       received.tag, world_, MPI_STATUS_IGNORE),
          "MPI_Sendrecv");
  };
  clock_.without_counting([&] { exchange(0, 0); });
  exchange(sent.bytes, received.bytes);
  return wire_bytes(transfer, rank_);
}

}  // namespace tp_plan::mpi
