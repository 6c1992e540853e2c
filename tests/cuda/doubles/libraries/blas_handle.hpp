#pragma once

#include <cublas_v2.h>

#include <functional>

#include "core/dtype.hpp"
#include "tests/cuda/doubles/libraries/workspace.hpp"
#include "tests/cuda/doubles/machine/world.hpp"

// What the doubles of cuBLAS and cuBLASLt share.

namespace tp_plan::doubles {

struct BlasHandle {
  int gpu = 0;
  cudaStream_t stream = nullptr;
  Workspace workspace;
  bool tf32 = false;
};

constexpr cublasStatus_t kStickyStatus = CUBLAS_STATUS_EXECUTION_FAILED;

cublasStatus_t blas_call(const Origin& origin, cublasHandle_t handle,
                         const std::function<void(World&, BlasHandle&)>& body);
DType dtype_of(cudaDataType type);
float host_scalar(const World& world, const char* name, const void* pointer);

}  // namespace tp_plan::doubles
