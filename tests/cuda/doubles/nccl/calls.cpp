#include <algorithm>

#include "tests/cuda/doubles/nccl/progress.hpp"

namespace tp_plan::doubles {
namespace {

struct GroupedCall {
  Operation operation;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
};

struct OpenGroup {
  std::uintptr_t world = 0;
  int depth = 0;
  std::vector<GroupedCall> calls;
};

OpenGroup& open_group(const World& world) {
  thread_local OpenGroup group;
  if (group.world != world.identity) group = {world.identity, 0, {}};
  return group;
}

/// Calls match by their order on a channel, so a mismatch shows as soon as both are made.
NcclLaunch::Part take_seat(const std::shared_ptr<Communicator>& communicator,
                           const Operation& call) {
  Clique& clique = *communicator->clique;
  Channel channel = kCollectiveChannel;
  int seat = communicator->rank;
  std::vector<int> gpus = clique.gpus;
  if (call.is_transfer()) {
    const bool sends = call.kind == OperationKind::Send;
    channel = sends ? Channel{seat, call.root} : Channel{call.root, seat};
    seat = sends ? 0 : 1;
    gpus = {clique.gpus[channel.first], clique.gpus[channel.second]};
  }

  const std::pair key{channel, communicator->calls_made[{channel, seat}]++};
  if (!clique.open_meetings.contains(key)) {
    auto& created = clique.open_meetings[key] = std::make_shared<Meeting>();
    for (const int gpu : gpus) created->seats.push_back({gpu, {}, false});
  }
  const auto meeting = clique.open_meetings.at(key);
  for (const Meeting::Seat& other : meeting->seats) {
    if (!other.call || call.matches(*other.call)) continue;
    violate("mismatch: GPU {} calls {} where GPU {} calls {}", communicator->gpu(), call.describe(),
            other.gpu, other.call->describe());
  }
  meeting->seats[seat].call = call;
  if (std::ranges::all_of(meeting->seats, [](const auto& each) { return each.call.has_value(); })) {
    clique.open_meetings.erase(key);
  }
  return {communicator, meeting, seat};
}

/// The calls of a group run at the same time.
void add_concurrent_accesses(std::vector<Access>& group, const std::vector<Access>& call) {
  for (const Access& access : call) {
    for (const Access& other : group) {
      require((access.use == Use::Read && other.use == Use::Read) || !overlap(access, other),
              "race: {} overlaps {} of another call in the group", access.name, other.name);
    }
  }
  group.insert(group.end(), call.begin(), call.end());
}

void launch_on_gpu(World& world, int gpu, const std::vector<GroupedCall>& calls) {
  auto launch = std::make_shared<NcclLaunch>();
  launch->gpu = gpu;
  launch->place_on_gpu = fabric_of(world).gpus[gpu].launches_made++;
  const auto stream = world.stream_of(calls.front().stream);
  std::vector<std::shared_ptr<Stream>> other_streams;
  std::vector<Access> accesses;
  for (const GroupedCall& call : calls) {
    const auto communicator = world.communicators.at(call.communicator);
    add_concurrent_accesses(accesses,
                            call.operation.accesses(communicator->rank, communicator->ranks()));
    launch->parts.push_back(take_seat(communicator, call.operation));
    if (launch->place_on_communicator.emplace(communicator, communicator->launches_made).second) {
      ++communicator->launches_made;
    }
    if (call.stream != calls.front().stream) other_streams.push_back(world.stream_of(call.stream));
  }

  // A group on several streams waits for all of them, and all of them for it.
  Scheduler& scheduler = world.scheduler;
  for (const auto& other : other_streams) scheduler.enqueue_wait(*stream, scheduler.mark(*other));
  world.submit(*stream, {calls.size() == 1 ? calls.front().operation.name() : "an NCCL group"},
               std::move(accesses),
               [&world, launch](Nanoseconds& time) { return advance_launch(world, launch, time); });
  for (const auto& other : other_streams) scheduler.enqueue_wait(*other, scheduler.mark(*stream));
}

void launch_group(World& world, const std::vector<GroupedCall>& calls) {
  std::map<int, std::vector<GroupedCall>> calls_by_gpu;
  for (const GroupedCall& call : calls) {
    calls_by_gpu[world.communicators.at(call.communicator)->gpu()].push_back(call);
  }
  for (const auto& entry : calls_by_gpu) {
    const GroupedCall& first = entry.second.front();
    const auto launch = [&world, entry,
                         held = world.communicators.at(first.communicator)->in_graphs] {
      launch_on_gpu(world, entry.first, entry.second);
    };
    if (auto& captured = world.stream_of(first.stream)->captured) {
      captured->emplace_back(launch);
    } else {
      launch();
    }
    world.counts.collectives += std::ssize(entry.second);
  }
}

/// The calls of a communicator that does not block reach their stream only when it is polled, so
/// whatever the host enqueues before that overtakes them.
ncclResult_t close_group(World& world) {
  const std::vector<GroupedCall> calls = std::exchange(open_group(world).calls, {});
  if (calls.empty()) return ncclSuccess;
  const auto launch = [&world, calls] {
    launch_group(world, calls);
    return true;
  };
  Communicator& first = *world.communicators.at(calls[0].communicator);
  if (!first.blocking) return finish_call(world, first, launch);
  launch();
  return ncclSuccess;
}

ncclResult_t communicate(const Operation& operation, ncclComm_t communicator, cudaStream_t stream) {
  return nccl_call({operation.name()}, [&](World& world) {
    // NCCL sets the device itself, so the current one does not matter.
    const int gpu = ready_communicator(world, communicator)->gpu();
    const int stream_gpu = world.stream_of(stream)->gpu;
    require(stream_gpu == gpu, "the communicator belongs to GPU {} and the stream to GPU {}", gpu,
            stream_gpu);
    OpenGroup& group = open_group(world);
    group.calls.push_back({operation, communicator, stream});
    return group.depth == 0 ? close_group(world) : ncclSuccess;
  });
}

}  // namespace

bool is_in_group(const World& world) { return open_group(world).depth > 0; }

}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

ncclResult_t ncclGroupStart() {
  return nccl_call({__func__}, [](World& world) {
    ++open_group(world).depth;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupEnd() {
  return nccl_call({__func__}, [](World& world) {
    require(open_group(world).depth > 0, "no group is open");
    return --open_group(world).depth == 0 ? close_group(world) : ncclSuccess;
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return communicate({OperationKind::AllReduce, sendbuff, recvbuff, count, datatype, op}, comm,
                     stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return communicate({OperationKind::Reduce, sendbuff, recvbuff, count, datatype, op, root}, comm,
                     stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return communicate({OperationKind::Broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root},
                     comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return communicate({OperationKind::AllGather, sendbuff, recvbuff, sendcount, datatype}, comm,
                     stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return communicate({OperationKind::ReduceScatter, sendbuff, recvbuff, recvcount, datatype, op},
                     comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return communicate({OperationKind::Send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm,
                     stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return communicate({OperationKind::Recv, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm,
                     stream);
}
