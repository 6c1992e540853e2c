#include <cstring>

#include "tests/cuda/doubles/runtime/call.hpp"

// Host memory is pageable here, unless it comes from cudaHostAlloc.

namespace tp_plan::doubles {
namespace {

constexpr Origin kCopyOrigin{"cudaMemcpyAsync"};

void require_host_memory(const World& world, const char* name, const void* pointer) {
  require(pointer != nullptr && !world.memory.holds(pointer), "{} is not in host memory", name);
}

/// The source is staged before the call returns, so the caller may reuse it at once.
void copy_to_device(World& world, Stream& stream, void* to, const void* from, std::int64_t bytes) {
  require_host_memory(world, "the source", from);
  const auto* first = static_cast<const char*>(from);
  world.submit(stream, kCopyOrigin, {dense_access("the destination", Use::Write, to, bytes)},
               host_copy_time(bytes), [to, staged = std::string(first, bytes)] {
                 std::memcpy(to, staged.data(), staged.size());
               });
}

/// Such a copy "might be synchronous", so a program has to bear both: even seeds wait for it.
void copy_to_host(World& world, Stream& stream, void* to, const void* from, std::int64_t bytes) {
  require_host_memory(world, "the destination", to);
  world.submit(stream, kCopyOrigin, {dense_access("the source", Use::Read, from, bytes)},
               host_copy_time(bytes), [=] { std::memcpy(to, from, bytes); });
  if (world.machine.seed % 2 == 0) world.wait_for(*world.scheduler.mark(stream));
}

void copy_on_device(World& world, Stream& stream, void* to, const void* from, std::int64_t bytes) {
  std::vector accesses{dense_access("the source", Use::Read, from, bytes),
                       dense_access("the destination", Use::Write, to, bytes)};
  require_separate_results(accesses);
  world.submit(stream, kCopyOrigin, std::move(accesses), memory_time(2 * bytes),
               [=] { std::memcpy(to, from, bytes); });
}

/// Unlike a copy of pageable memory, it returns at once, and touches both ends only when it runs.
void copy_pinned(World& world, Stream& stream, void* to, const void* from, std::int64_t bytes,
                 cudaMemcpyKind kind) {
  const bool uploads = world.memory.is_pinned(from);
  require(uploads != world.memory.is_pinned(to), "the double lacks copies within the host");
  require(kind == cudaMemcpyDefault ||
              kind == (uploads ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost),
          "the kind of copy does not suit the pointers");
  world.submit(stream, kCopyOrigin,
               {dense_access("the source", Use::Read, from, bytes),
                dense_access("the destination", Use::Write, to, bytes)},
               host_copy_time(bytes), [=] { std::memcpy(to, from, bytes); });
}

cudaMemcpyKind inferred_kind(const World& world, const void* to, const void* from) {
  if (!world.memory.holds(from)) return cudaMemcpyHostToDevice;
  return world.memory.holds(to) ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
}

}  // namespace
}  // namespace tp_plan::doubles

using namespace tp_plan::doubles;

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return runtime_call(kCopyOrigin, [&](World& world) {
    // Unlike a launch, a copy may go to a stream of another device than the current one.
    const auto queue = world.stream_of(stream);
    if (count == 0) return cudaSuccess;
    if (world.memory.is_pinned(dst) || world.memory.is_pinned(src)) {
      copy_pinned(world, *queue, dst, src, count, kind);
      return cudaSuccess;
    }
    switch (kind == cudaMemcpyDefault ? inferred_kind(world, dst, src) : kind) {
      case cudaMemcpyHostToDevice: copy_to_device(world, *queue, dst, src, count); break;
      case cudaMemcpyDeviceToHost: copy_to_host(world, *queue, dst, src, count); break;
      case cudaMemcpyDeviceToDevice: copy_on_device(world, *queue, dst, src, count); break;
      default: violate("the double lacks copies of kind {}", static_cast<int>(kind));
    }
    return cudaSuccess;
  });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  const Origin origin{__func__};
  return runtime_call(origin, [&](World& world) {
    const auto queue = world.stream_of(stream);
    world.require_current(queue->gpu, "the stream");
    if (count == 0) return cudaSuccess;
    world.submit(*queue, origin, {dense_access("the destination", Use::Write, devPtr, count)},
                 memory_time(count), [=] { std::memset(devPtr, value, count); });
    return cudaSuccess;
  });
}
