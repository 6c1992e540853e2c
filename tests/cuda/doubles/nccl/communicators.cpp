#include <algorithm>
#include <cstring>
#include <set>

#include "tests/cuda/doubles/nccl/fabric.hpp"

namespace tp_plan::doubles {
namespace {

void attend(World& world, Rendezvous& rendezvous, int rank, int ranks,
            const Rendezvous::Member& member) {
  if (rendezvous.members.empty()) rendezvous.ranks = ranks;
  require(ranks == rendezvous.ranks, "the ranks disagree on their number: {} and {}", ranks,
          rendezvous.ranks);
  require(rendezvous.members.emplace(rank, member).second, "rank {} joins twice with one id", rank);
  world.wait_until([&] { return std::ssize(rendezvous.members) == ranks; });
}

/// The communicator of one who has attended. Keys order the ranks, and old ranks break ties.
std::shared_ptr<Communicator> communicator_for(World& world, Rendezvous& rendezvous, int old_rank) {
  const int color = rendezvous.members.at(old_rank).color;
  std::set<std::pair<int, int>> order;
  for (const auto& [rank, member] : rendezvous.members) {
    if (member.color == color) order.emplace(member.key, rank);
  }
  auto communicator = std::make_shared<Communicator>();
  std::vector<int> gpus;
  for (const auto& [key, rank] : order) {
    if (rank == old_rank) communicator->rank = std::ssize(gpus);
    gpus.push_back(rendezvous.members.at(rank).gpu);
  }
  std::shared_ptr<Clique>& clique = rendezvous.cliques[color];
  if (!clique) {
    world.scheduler.align_times(gpus);
    clique = std::make_shared<Clique>(Clique{gpus, {}});
  }
  communicator->clique = clique;
  return communicator;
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

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return nccl_call({__func__}, [&](World& world) {
    answer(comm) = nullptr;
    if (!world.machine.has_driver || world.machine.gpus == 0) return ncclUnhandledCudaError;
    require(rank >= 0 && rank < nranks, "there is no rank {} among {}", rank, nranks);
    Fabric& fabric = fabric_of(world);
    std::uintptr_t id = 0;
    std::memcpy(&id, commId.internal, sizeof(id));
    require(fabric.rendezvous_by_id.contains(id), "the id is not from this process");
    Rendezvous& rendezvous = fabric.rendezvous_by_id.at(id);
    attend(world, rendezvous, rank, nranks, {host_thread().gpu, 0, rank});

    const auto communicator = communicator_for(world, rendezvous, rank);
    const std::vector<int>& gpus = communicator->clique->gpus;
    if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
      fabric.last_error = "Duplicate GPU detected";
      return ncclInvalidUsage;
    }
    *comm = world.communicators.add(communicator);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  return nccl_call({__func__}, [&](World& world) {
    answer(newcomm) = nullptr;
    require(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "the color is negative");
    require(config == nullptr || config->blocking != 0, "the double has only blocking calls");
    const auto parent = world.communicators.at(comm);
    require(parent->launches_finished == parent->launches_made,
            "the communicator has outstanding operations");
    Rendezvous& rendezvous = fabric_of(world).splits[parent->clique][parent->splits_made++];
    attend(world, rendezvous, parent->rank, parent->ranks(), {parent->gpu(), color, key});
    if (color != NCCL_SPLIT_NOCOLOR) {
      *newcomm = world.communicators.add(communicator_for(world, rendezvous, parent->rank));
    }
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  const auto body = [&](World& world) {
    if (comm == nullptr) return ncclSuccess;
    const auto communicator = world.communicators.remove(comm);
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
    std::ignore = world.communicators.at(comm);
    answer(asyncError) = fabric_of(world).failed ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
  });
}
