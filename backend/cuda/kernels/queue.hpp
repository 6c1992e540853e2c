#pragma once

#include <cublas_v2.h>

#include <cstddef>
#include <cstdint>

#include "backend/cuda/span.hpp"

namespace tp_plan::cuda {

/// The values of StepContext that change with the batch. Kernels read them from the device's
/// memory, so that one graph serves every step.
enum LossScale : std::uint8_t { kLabelScale, kGradientScale, kLossScales };

/// The stream that work is enqueued on, and the resources that go with it.
struct Queue {
  cudaStream_t stream = nullptr;
  cublasHandle_t blas = nullptr;
  Span<float> partials;  // Scratch for sums that take two stages.
  int multiprocessors = 1;
  Span<std::byte> blas_workspace{};
  Span<const float> loss_scales{};  // indexed by LossScale
};

}  // namespace tp_plan::cuda
