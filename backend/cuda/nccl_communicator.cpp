#include "backend/cuda/nccl_communicator.hpp"

#include <fmt/format.h>

#include <cstring>
#include <ranges>

#include "backend/cuda/checks.hpp"

namespace tp_plan::cuda {
namespace {

void check_nccl(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess) return;
  fail(call, fmt::format("{} {}\n  run with NCCL_DEBUG=WARN for NCCL's own account",
                         ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

ncclDataType_t nccl_type(DType dtype) {
  ensure(dtype == DType::Fp32 || is_half(dtype), "only floating-point values are reduced");
  if (dtype == DType::Fp32) return ncclFloat32;
  return dtype == DType::Bf16 ? ncclBfloat16 : ncclFloat16;
}

/// Sends and receives block the GPU, so those that depend on each other must start as one group.
template <class Calls>
void as_one_group(const Calls& calls) {
  check_nccl(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();  // it only repeats the error
    throw;
  }
  check_nccl(ncclGroupEnd(), "ncclGroupEnd");
}

}  // namespace

std::string NcclCommunicator::new_rendezvous() {
  ncclUniqueId id{};
  check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return {std::begin(id.internal), std::end(id.internal)};
}

NcclCommunicator::NcclCommunicator(const Program& program, int rank, Timeline& timeline,
                                   GraphRecorder& recorder, const std::string& rendezvous)
    : rank_(rank), timeline_(timeline), recorder_(recorder) {
  ncclUniqueId id{};
  ensure(rendezvous.size() == sizeof id, "the rendezvous is NCCL's");
  std::memcpy(&id, rendezvous.data(), sizeof id);
  ncclComm_t world = nullptr;
  check_nccl(ncclCommInitRank(&world, program.ranks(), id, rank), "ncclCommInitRank");
  owned_.push_back(world);
  try {
    split(program);
  } catch (...) {
    close(false);
    throw;
  }
  timeline_.while_waiting([this] {
    for (ncclComm_t communicator : owned_) {
      ncclResult_t state = ncclSuccess;
      check_nccl(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
      check_nccl(state, "communication over NCCL");
    }
  });
}

void NcclCommunicator::split(const Program& program) {
  for (const Group& group : collective_groups(program)) {
    ncclComm_t& communicator = groups_[group] = owned_.front();
    if (group.size() == program.ranks()) continue;  // each one costs memory
    check_nccl(
        ncclCommSplit(owned_.front(), group.members(rank_).front(), rank_, &communicator, nullptr),
        "ncclCommSplit");
    owned_.push_back(communicator);
  }
}

/// Destroying waits for pending calls, which only an abort can end if a peer has failed. Aborts go
/// in one group, as each would wait for a stuck call of the next communicator.
void NcclCommunicator::close(bool gracefully) noexcept {
  const auto release = [](ncclResult_t result) {
    if (result != ncclSuccess) warn("closing a NCCL communicator", ncclGetErrorString(result));
  };
  timeline_.while_waiting(nullptr);
  recorder_.forget_all();
  if (gracefully) {
    for (ncclComm_t communicator : std::views::reverse(owned_))
      release(ncclCommDestroy(communicator));
    return;
  }
  release(ncclGroupStart());
  for (ncclComm_t communicator : std::views::reverse(owned_)) release(ncclCommAbort(communicator));
  release(ncclGroupEnd());
}

std::int64_t NcclCommunicator::run(const Collective& collective, const std::byte* source,
                                   std::byte* destination) {
  ncclComm_t group = groups_.at(collective.group);
  cudaStream_t stream = timeline_.current_stream();
  const std::size_t count = collective.chunk_elements;
  const std::size_t bytes = collective.chunk_bytes();
  const ncclRedOp_t operation = collective.reduction == Reduction::Sum ? ncclSum : ncclMax;
  switch (collective.kind) {
    case CommKind::AllReduce:
      check_nccl(ncclAllReduce(source, destination, count, nccl_type(collective.dtype), operation,
                               group, stream),
                 "ncclAllReduce");
      break;
    case CommKind::Reduce:
      check_nccl(ncclReduce(source, destination, count, nccl_type(collective.dtype), operation,
                            /*root=*/0, group, stream),
                 "ncclReduce");
      break;
    case CommKind::ReduceScatter:
      check_nccl(ncclReduceScatter(source, destination, count, nccl_type(collective.dtype),
                                   operation, group, stream),
                 "ncclReduceScatter");
      break;
    case CommKind::AllGather:
      check_nccl(ncclAllGather(source, destination, bytes, ncclUint8, group, stream),
                 "ncclAllGather");
      break;
    case CommKind::Broadcast:
      check_nccl(ncclBroadcast(source, destination, bytes, ncclUint8, /*root=*/0, group, stream),
                 "ncclBroadcast");
      break;
    case CommKind::AllToAll:
    case CommKind::Gather:
    case CommKind::Scatter:
      as_one_group([&] { exchange_chunks(collective, source, destination); });
      break;
    case CommKind::SendReceive: fail_invariant("a transfer was issued as a collective");
  }
  return wire_bytes(collective);
}

/// NCCL has calls of its own for these only from 2.28.
void NcclCommunicator::exchange_chunks(const Collective& collective, const std::byte* source,
                                       std::byte* destination) {
  ncclComm_t group = groups_.at(collective.group);
  cudaStream_t stream = timeline_.current_stream();
  const std::int64_t bytes = collective.chunk_bytes();
  const bool gathers = collective.kind == CommKind::Gather;
  const bool scatters = collective.kind == CommKind::Scatter;
  const auto flows = [&](int from, int to) {
    return (!gathers || to == 0) && (!scatters || from == 0);
  };
  const int own = collective.group.position(rank_);
  for (int peer = 0; peer < collective.group.size(); ++peer) {
    if (flows(own, peer)) {
      check_nccl(
          ncclSend(source + (gathers ? 0 : peer * bytes), bytes, ncclUint8, peer, group, stream),
          "ncclSend");
    }
    if (flows(peer, own)) {
      check_nccl(ncclRecv(destination + (scatters ? 0 : peer * bytes), bytes, ncclUint8, peer,
                          group, stream),
                 "ncclRecv");
    }
  }
}

std::int64_t NcclCommunicator::run(const UnevenExchange& exchange, const std::byte* source,
                                   std::byte* destination) {
  ncclComm_t group = groups_.at(exchange.group);
  cudaStream_t stream = timeline_.current_stream();
  as_one_group([&] {
    for (const auto& [member, offset, bytes] : exchange.sent)
      check_nccl(ncclSend(source + offset, bytes, ncclUint8, member, group, stream), "ncclSend");
    for (const auto& [member, offset, bytes] : exchange.received)
      check_nccl(ncclRecv(destination + offset, bytes, ncclUint8, member, group, stream),
                 "ncclRecv");
  });
  return exchange.wire_bytes(rank_);
}

std::int64_t NcclCommunicator::run(const Transfer& transfer, const std::byte* source,
                                   std::byte* destination) {
  cudaStream_t stream = timeline_.current_stream();
  as_one_group([&] {
    if (const auto& sent = transfer.send) {
      check_nccl(
          ncclSend(source, sent->bytes, ncclUint8, sent->peer.of(rank_), owned_.front(), stream),
          "ncclSend");
    }
    if (const auto& received = transfer.receive) {
      check_nccl(ncclRecv(destination, received->bytes, ncclUint8, received->peer.of(rank_),
                          owned_.front(), stream),
                 "ncclRecv");
    }
  });
  return wire_bytes(transfer, rank_);
}

}  // namespace tp_plan::cuda
