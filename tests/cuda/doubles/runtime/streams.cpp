#include "tests/cuda/doubles/runtime/call.hpp"

using namespace tp_plan::doubles;

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return runtime_call({__func__}, [&](World&) {
    if (leastPriority != nullptr) *leastPriority = 0;
    if (greatestPriority != nullptr) *greatestPriority = -5;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned int flags) {
  return runtime_call({"cudaStreamCreate"}, [&](World& world) {
    require(flags == cudaStreamDefault || flags == cudaStreamNonBlocking, "unknown flags {}",
            flags);
    answer(pStream) = world.streams.add(world.scheduler.create_stream(host_thread().gpu));
    return cudaSuccess;
  });
}

// A priority is a hint, which promises no order.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned int flags,
                                         int /*priority*/) {
  return cudaStreamCreateWithFlags(pStream, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto body = [&](World& world) {
    world.streams.remove(stream)->destroyed = true;  // its work still runs
    return cudaSuccess;
  };
  return runtime_call({__func__}, body, AfterViolation::Run);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return runtime_call({__func__}, [&](World& world) {
    const auto queue = world.stream_of(stream);
    require(!queue->captured, "a stream is queried while it is captured");
    ++world.counts.host_waits;
    if (!world.poll([&] { return queue->queue.empty(); })) return cudaErrorNotReady;
    world.scheduler.observe(queue->gpu, queue->clock, queue->time);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return runtime_call({__func__}, [&](World& world) {
    ++world.counts.host_waits;
    world.wait_for(*world.scheduler.mark(*world.stream_of(stream)));
    return cudaSuccess;
  });
}
