#include <utility>

#include "tests/cuda/doubles/runtime/call.hpp"

using namespace tp_plan::doubles;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return runtime_call({__func__}, [&](World& world) {
    answer(total) = world.machine.memory_bytes;
    answer(free) = world.machine.memory_bytes - world.memory.used_bytes(host_thread().gpu);
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return runtime_call({__func__}, [&](World& world) {
    answer(devPtr) = nullptr;
    if (size == 0) return cudaSuccess;
    const int gpu = host_thread().gpu;
    if (std::cmp_less_equal(size, world.machine.memory_bytes - world.memory.used_bytes(gpu))) {
      *devPtr = world.memory.allocate(gpu, size);
    }
    if (*devPtr == nullptr) return cudaErrorMemoryAllocation;
    ++world.counts.allocations;
    return cudaSuccess;
  });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned int flags) {
  return runtime_call({__func__}, [&](World& world) {
    require(flags == cudaHostAllocMapped, "the double has only mapped memory");
    answer(pHost) = nullptr;
    if (size == 0) return cudaSuccess;
    if (std::cmp_less_equal(size, world.machine.pinnable_bytes - world.memory.pinned_bytes()))
      *pHost = world.memory.allocate_pinned(host_thread().gpu, size);
    if (*pHost == nullptr) return cudaErrorMemoryAllocation;
    ++world.counts.allocations;
    return cudaSuccess;
  });
}

namespace {

cudaError_t free_memory(const Origin& origin, void* memory, bool pinned) {
  const auto body = [&](World& world) {
    if (memory == nullptr) return cudaSuccess;
    const int gpu = world.memory.owner(memory);
    require(world.memory.is_pinned(memory) == pinned, "the memory is of the other kind");
    // It waits for the whole GPU, so freeing behind a stuck collective hangs, as on a real one.
    if (world.violation.empty()) {
      for (const auto& mark : world.scheduler.mark_all(gpu)) world.wait_for(*mark);
    }
    world.memory.release(memory);
    return cudaSuccess;
  };
  return runtime_call(origin, body, AfterViolation::Run);
}

}  // namespace

cudaError_t cudaFree(void* devPtr) { return free_memory({__func__}, devPtr, false); }

cudaError_t cudaFreeHost(void* ptr) { return free_memory({__func__}, ptr, true); }
