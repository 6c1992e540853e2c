#include "tests/cuda/doubles/nccl/fabric.hpp"

#include "tests/cuda/doubles/machine/environment.hpp"

namespace tp_plan::doubles {
namespace {

constexpr ncclResult_t kStickyResult = ncclUnhandledCudaError;

}  // namespace

Fabric& fabric_of(World& world) {
  if (!world.fabric) {
    world.fabric = std::make_shared<Fabric>();
    world.fabric->gpus.resize(world.machine.gpus);
    world.fabric->launches_in_host_order = environment_value("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
  }
  return *world.fabric;
}

std::shared_ptr<Communicator> ready_communicator(World& world, ncclComm_t handle) {
  auto communicator = world.communicators.at(handle);
  require(!communicator->in_progress, "the communicator's last call is still in progress");
  return communicator;
}

ncclResult_t finish_call(World& world, Communicator& communicator, std::function<bool()> rest) {
  if (!communicator.blocking) {
    communicator.in_progress = std::move(rest);
    return ncclInProgress;
  }
  bool is_over = false;
  world.wait_until([&] { return is_over = is_over || rest(); });
  return ncclSuccess;
}

ncclResult_t nccl_call(const Origin& origin, const std::function<ncclResult_t(World&)>& body,
                       AfterViolation after) {
  ncclResult_t result = ncclSuccess;
  return enter(origin, [&](World& world) { result = body(world); }, after) ? result : kStickyResult;
}

}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

ncclResult_t ncclGetVersion(int* version) {
  return nccl_call({__func__}, [&](World&) {
    answer(version) = NCCL_VERSION_CODE;
    return ncclSuccess;
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  const std::string broken = result == kStickyResult ? violation() : "";
  if (!broken.empty()) return lasting_text(broken);
  switch (result) {
    case ncclSuccess: return "no error";
    case ncclUnhandledCudaError: return "unhandled cuda error";
    case ncclSystemError: return "unhandled system error";
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    default: return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  const std::scoped_lock lock(world_lock());
  World& world = the_world();
  return lasting_text(world.violation.empty() ? fabric_of(world).last_error : world.violation);
}
