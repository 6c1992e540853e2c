#pragma once

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "backend/cuda/span.hpp"

// RAII owners of CUDA and cuBLAS handles. All are created on the current GPU.

namespace tp_plan::cuda {

struct Release {
  void operator()(std::byte* memory) const noexcept;
  void operator()(cudaStream_t stream) const noexcept;
  void operator()(cudaEvent_t event) const noexcept;
  void operator()(cublasHandle_t blas) const noexcept;
  void operator()(cudaGraph_t graph) const noexcept;
  void operator()(cudaGraphExec_t graph) const noexcept;
};

struct Unpin {
  void operator()(std::byte* memory) const noexcept;
};

using PinnedMemory = std::unique_ptr<std::byte, Unpin>;
using Memory = std::unique_ptr<std::byte, Release>;
using Stream = std::unique_ptr<CUstream_st, Release>;
using Event = std::unique_ptr<CUevent_st, Release>;
using Blas = std::unique_ptr<cublasContext, Release>;
using CapturedGraph = std::unique_ptr<CUgraph_st, Release>;
using LaunchableGraph = std::unique_ptr<CUgraphExec_st, Release>;

Memory allocate(std::int64_t bytes);
/// Page-locked memory of the host, which the GPU's kernels reach at the same addresses.
PinnedMemory allocate_pinned(std::int64_t bytes);
/// An urgent stream's kernels get the next free multiprocessors, ahead of other streams' blocks.
Stream make_stream(bool urgent);
Event make_event();
/// With a workspace of its own, cuBLAS allocates nothing later.
Blas make_blas(cudaStream_t stream, Span<std::byte> workspace);

int attribute(cudaDeviceAttr which, int gpu);

}  // namespace tp_plan::cuda
