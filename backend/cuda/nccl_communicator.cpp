#include "backend/cuda/nccl_communicator.hpp"

#include <fmt/format.h>

#include <atomic>
#include <cstring>
#include <ranges>

#include "backend/cuda/checks.hpp"

namespace tp_plan::cuda {
namespace {

void check_nccl(ncclResult_t result, std::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  fail(call, fmt::format("{} {}\n  run with NCCL_DEBUG=WARN for NCCL's own account",
                         ncclGetErrorString(result), ncclGetLastError(nullptr)));
}

ncclDataType_t nccl_type(DType dtype) {
  ensure(dtype == DType::Fp32 || is_half(dtype), "only floating-point values are reduced");
  if (dtype == DType::Fp32) return ncclFloat32;
  return dtype == DType::Bf16 ? ncclBfloat16 : ncclFloat16;
}

/// Whether the communicator's last call is over. It throws if that has failed.
bool is_ready(ncclComm_t communicator, std::string_view call) {
  ncclResult_t state = ncclSuccess;
  check_nccl(ncclCommGetAsyncError(communicator, &state), "ncclCommGetAsyncError");
  check_nccl(state, call);
  return state == ncclSuccess;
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
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    const ncclResult_t result =
        ncclCommInitRankConfig(&owned_.emplace_back(nullptr), program.ranks(), id, rank, &config);
    complete(result, owned_.front(), "ncclCommInitRankConfig");
    split(program);
  } catch (...) {
    close(false);
    throw;
  }
  timeline_.while_waiting([this] {
    for (ncclComm_t communicator : owned_) is_ready(communicator, "communication over NCCL");
  });
}

void NcclCommunicator::complete(ncclResult_t result, ncclComm_t communicator,
                                std::string_view call) const {
  check_nccl(result, call);
  timeline_.wait_until([&] { return is_ready(communicator, call); });
}

/// Sends and receives block the GPU, so those that depend on each other must start as one group.
void NcclCommunicator::as_one_group(ncclComm_t communicator,
                                    const std::function<void()>& calls) const {
  check_nccl(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (...) {
    ncclGroupEnd();  // Its result would only repeat the error.
    throw;
  }
  complete(ncclGroupEnd(), communicator, "ncclGroupEnd");
}

/// A new communicator has its parent's settings, and exists once the parent is ready again.
void NcclCommunicator::split(const Program& program) {
  ncclComm_t world = owned_.front();
  for (const Group& group : collective_groups(program)) {
    groups_[group] = world;
    // The world's communicator is reused, because each one costs memory.
    if (group.size() == program.ranks()) continue;
    ncclComm_t& own = owned_.emplace_back(nullptr);
    complete(ncclCommSplit(world, group.members(rank_).front(), rank_, &own, nullptr), world,
             "ncclCommSplit");
    timeline_.wait_until([&] {
      ncclComm_t made = std::atomic_ref(own).load();
      return is_ready(made == nullptr ? world : made, "ncclCommSplit") && made != nullptr;
    });
    groups_[group] = own;
  }
}

/// Unlike ncclCommDestroy, finalising can be abandoned if a peer never joins in.
bool NcclCommunicator::finalise() noexcept {
  try {
    for (ncclComm_t communicator : std::views::reverse(owned_))
      complete(ncclCommFinalize(communicator), communicator, "ncclCommFinalize");
    return true;
  } catch (...) {
    return false;  // The results are complete, and an abort frees the same resources.
  }
}

/// Finalising waits for pending calls, which only an abort can end if a peer has failed. Aborts go
/// in one group, as each would wait for a stuck call of the next communicator.
void NcclCommunicator::close(bool gracefully) noexcept {
  const auto release = [](ncclResult_t result) {
    if (result != ncclSuccess && result != ncclInProgress)
      warn("closing a NCCL communicator", ncclGetErrorString(result));
  };
  timeline_.while_waiting(nullptr);
  recorder_.forget_all();
  if (gracefully && finalise()) {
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
      complete(ncclAllReduce(source, destination, count, nccl_type(collective.dtype), operation,
                             group, stream),
               group, "ncclAllReduce");
      break;
    case CommKind::Reduce:
      complete(ncclReduce(source, destination, count, nccl_type(collective.dtype), operation,
                          /*root=*/0, group, stream),
               group, "ncclReduce");
      break;
    case CommKind::ReduceScatter:
      complete(ncclReduceScatter(source, destination, count, nccl_type(collective.dtype), operation,
                                 group, stream),
               group, "ncclReduceScatter");
      break;
    case CommKind::AllGather:
      complete(ncclAllGather(source, destination, bytes, ncclUint8, group, stream), group,
               "ncclAllGather");
      break;
    case CommKind::Broadcast:
      complete(ncclBroadcast(source, destination, bytes, ncclUint8, /*root=*/0, group, stream),
               group, "ncclBroadcast");
      break;
    case CommKind::AllToAll:
    case CommKind::Gather:
    case CommKind::Scatter:
      as_one_group(group, [&] { exchange_chunks(collective, source, destination); });
      break;
    case CommKind::HostCopy:
      fail_invariant("a copy to or from the host was issued as a collective");
    case CommKind::SendReceive: fail_invariant("a transfer was issued as a collective");
  }
  return wire_bytes(collective);
}

/// Builds a collective from sends and receives. NCCL has all-to-all, gather and scatter only from
/// 2.28.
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
  as_one_group(group, [&] {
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
  as_one_group(owned_.front(), [&] {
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
