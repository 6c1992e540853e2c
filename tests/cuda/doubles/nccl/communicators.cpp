#include <algorithm>
#include <cstring>
#include <set>

#include "tests/cuda/doubles/nccl/fabric.hpp"

namespace tp_plan::doubles {
namespace {

void attend(Rendezvous& rendezvous, int rank, int ranks, const Rendezvous::Member& member) {
  if (rendezvous.members.empty()) rendezvous.ranks = ranks;
  require(ranks == rendezvous.ranks, "the ranks disagree on their number: {} and {}", ranks,
          rendezvous.ranks);
  require(rendezvous.members.emplace(rank, member).second, "rank {} joins twice with one id", rank);
}

bool is_complete(const Rendezvous& rendezvous) {
  return std::ssize(rendezvous.members) == rendezvous.ranks;
}

/// Places the communicator of one who has attended. Keys order the ranks, and old ranks break ties.
void seat_in_clique(World& world, Rendezvous& rendezvous, int old_rank,
                    Communicator& communicator) {
  const int color = rendezvous.members.at(old_rank).color;
  std::set<std::pair<int, int>> order;
  for (const auto& [rank, member] : rendezvous.members) {
    if (member.color == color) order.emplace(member.key, rank);
  }
  std::vector<int> gpus;
  for (const auto& [key, rank] : order) {
    if (rank == old_rank) communicator.rank = std::ssize(gpus);
    gpus.push_back(rendezvous.members.at(rank).gpu);
  }
  std::shared_ptr<Clique>& clique = rendezvous.cliques[color];
  if (!clique) {
    world.scheduler.align_times(gpus);
    clique = std::make_shared<Clique>(Clique{gpus, {}});
  }
  communicator.clique = clique;
}

}  // namespace
}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return nccl_call({__func__}, [&](World& world) {
    const std::uintptr_t id = fresh_handle();
    fabric_of(world).rendezvous_by_id.try_emplace(id);
    answer(uniqueId) = {};
    std::memcpy(uniqueId->internal, &id, sizeof(id));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return nccl_call({__func__}, [&](World& world) {
    answer(comm) = nullptr;
    if (!world.machine.has_driver || world.machine.gpus == 0) return ncclUnhandledCudaError;
    const int gpu = host_thread().gpu;
    if (world.machine.fault == Fault::NcclPeerFailsToJoin && gpu == 1) return ncclSystemError;
    require(rank >= 0 && rank < nranks, "there is no rank {} among {}", rank, nranks);
    Fabric& fabric = fabric_of(world);
    std::uintptr_t id = 0;
    std::memcpy(&id, commId.internal, sizeof(id));
    require(fabric.rendezvous_by_id.contains(id), "the id is not from this process");
    Rendezvous& rendezvous = fabric.rendezvous_by_id.at(id);
    attend(rendezvous, rank, nranks, {gpu, 0, rank});

    const auto communicator = std::make_shared<Communicator>();
    communicator->blocking = config == nullptr || config->blocking != 0;
    const ncclResult_t result =
        finish_call(world, *communicator, [&world, &rendezvous, rank, own = communicator.get()] {
          if (!is_complete(rendezvous)) return false;
          seat_in_clique(world, rendezvous, rank, *own);
          return true;
        });
    std::set<int> gpus;
    for (const auto& [other, member] : rendezvous.members) gpus.insert(member.gpu);
    if (gpus.size() < rendezvous.members.size()) {
      fabric.last_error = "Duplicate GPU detected";
      return ncclInvalidUsage;
    }
    *comm = world.communicators.add(communicator);
    return result;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return nccl_call({__func__}, [&](World& world) {
    answer(newcomm) = nullptr;
    require(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "the color is negative");
    require(config == nullptr, "the double has only the parent's settings");
    Communicator& parent = *ready_communicator(world, comm);
    require(parent.launches_finished == parent.launches_made,
            "the communicator has outstanding operations");
    Rendezvous& rendezvous = fabric_of(world).splits[parent.clique][parent.splits_made++];
    attend(rendezvous, parent.rank, parent.ranks(), {parent.gpu(), color, key});
    return finish_call(world, parent, [&world, &rendezvous, &parent, color, newcomm] {
      if (!is_complete(rendezvous)) return false;
      if (color == NCCL_SPLIT_NOCOLOR) return true;
      const auto child = std::make_shared<Communicator>();
      child->blocking = parent.blocking;
      seat_in_clique(world, rendezvous, parent.rank, *child);
      *newcomm = world.communicators.add(child);
      return true;
    });
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return nccl_call({__func__}, [&](World& world) {
    Communicator& own = *ready_communicator(world, comm);
    return finish_call(world, own, [&own] { return own.launches_finished == own.launches_made; });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto body = [&](World& world) {
    if (comm == nullptr) return ncclSuccess;
    const auto communicator = world.communicators.remove(comm);
    require(!communicator->in_progress, "the communicator's last call is still in progress");
    require(communicator->in_graphs.use_count() == 1, "hangs: a graph still has one of its calls");
    world.wait_until([&] {
      if (communicator->launches_finished == communicator->launches_made) return true;
      require(!fabric_of(world).failed, "hangs: after an asynchronous error, only an abort ends");
      return false;
    });
    return ncclSuccess;
  };
  return nccl_call({__func__}, body, AfterViolation::Run);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const auto body = [&](World& world) {
    if (comm == nullptr) return ncclSuccess;
    const auto communicator = world.communicators.remove(comm);
    communicator->aborted = true;
    if (!communicator->clique) return ncclSuccess;  // it was still being made
    communicator->clique->closing = true;
    // A stall stands for a stuck NCCL kernel, so this ends it.
    world.scheduler.set_stalled(communicator->gpu(), false);
    const Fabric::Gpu& gpu = fabric_of(world).gpus.at(communicator->gpu());
    require(is_in_group(world) || gpu.launches_made - gpu.launches_finished <=
                                      communicator->launches_made - communicator->launches_finished,
            "may hang: outside a group, an abort waits for other communicators' pending calls");
    return ncclSuccess;
  };
  return nccl_call({__func__}, body, AfterViolation::Run);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return nccl_call({__func__}, [&](World& world) {
    std::function<bool()>& rest = world.communicators.at(comm)->in_progress;
    if (rest && rest()) rest = nullptr;
    answer(asyncError) = rest ? ncclInProgress : ncclSuccess;
    if (fabric_of(world).failed) *asyncError = ncclRemoteError;
    return ncclSuccess;
  });
}
