#include "backend/cuda/handles.hpp"

#include <algorithm>
#include <string>

#include "backend/cuda/checks.hpp"
#include "core/units.hpp"

namespace tp_plan::cuda {

void Release::operator()(std::byte* memory) const noexcept {
  check_release(cudaFree(memory), "cudaFree");
}

void Release::operator()(cudaStream_t stream) const noexcept {
  check_release(cudaStreamDestroy(stream), "cudaStreamDestroy");
}

void Release::operator()(cudaEvent_t event) const noexcept {
  check_release(cudaEventDestroy(event), "cudaEventDestroy");
}

void Release::operator()(cublasHandle_t blas) const noexcept {
  if (const cublasStatus_t status = cublasDestroy(blas); status != CUBLAS_STATUS_SUCCESS)
    warn("cublasDestroy", cublasGetStatusString(status));
}

void Release::operator()(cudaGraph_t graph) const noexcept {
  check_release(cudaGraphDestroy(graph), "cudaGraphDestroy");
}

void Release::operator()(cudaGraphExec_t graph) const noexcept {
  check_release(cudaGraphExecDestroy(graph), "cudaGraphExecDestroy");
}

void Unpin::operator()(std::byte* memory) const noexcept {
  check_release(cudaFreeHost(memory), "cudaFreeHost");
}

PinnedMemory allocate_pinned(std::int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocMapped);
  const std::string call = "cudaHostAlloc of " + format_bytes(bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // Clears the error, or the next launch would be blamed for it.
    fail(call,
         "the host cannot pin the memory that the plan offloads to\n  free some of the host's "
         "memory, raise the job's limit on it, or plan with --offload none and "
         "--offload-activations off");
  }
  check(status, call);
  return PinnedMemory(static_cast<std::byte*>(memory));
}

Memory allocate(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, std::max<std::int64_t>(bytes, 1)),
        "cudaMalloc of " + format_bytes(bytes));
  return Memory(static_cast<std::byte*>(memory));
}

Stream make_stream(bool urgent) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least),
        "cudaStreamCreateWithPriority");
  return Stream(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDefault), "cudaEventCreateWithFlags");
  return Event(event);
}

Blas make_blas(cudaStream_t stream, Span<std::byte> workspace) {
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle), "cublasCreate");
  Blas blas(handle);
  // This comes first, because it resets the workspace.
  check(cublasSetStream(handle, stream), "cublasSetStream");
  check(cublasSetWorkspace(handle, workspace.data, workspace.size), "cublasSetWorkspace");
  // Without this mode, a split-k GEMM may add its partial sums in 16 bits.
  check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        "cublasSetMathMode");
  return blas;
}

int attribute(cudaDeviceAttr which, int gpu) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, gpu), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace tp_plan::cuda
