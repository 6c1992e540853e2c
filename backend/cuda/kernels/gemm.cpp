#include "backend/cuda/kernels/gemm.hpp"

#include <fmt/format.h>

#include <limits>

#include "backend/cuda/checks.hpp"

namespace tp_plan::cuda {
namespace {

int as_blas_size(std::int64_t size) {
  if (size <= std::numeric_limits<int>::max()) return static_cast<int>(size);
  throw RunError(fmt::format(
      "a matrix side of {} is beyond cuBLAS's 32-bit sizes\n  use a smaller --micro-batch", size));
}

}  // namespace

cudaDataType_t blas_type(const Matrices& matrices) {
  if (matrices.dtype == DType::Fp32) return CUDA_R_32F;
  return matrices.dtype == DType::Bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

cublasOperation_t blas_operation(const Matrices& matrices) {
  return matrices.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

/// cuBLAS is column-major, and so sees every matrix transposed: it is asked for cᵀ = bᵀ·aᵀ.
void gemm(const Queue& queue, const MatmulSize& size, float scale, const Matrices& a,
          const Matrices& b, const Matrices& c, bool accumulate) {
  const float kept = accumulate ? 1 : 0;
  const int m = as_blas_size(size.m);
  const int n = as_blas_size(size.n);
  const int k = as_blas_size(size.k);
  const int a_stride = as_blas_size(a.row_stride);
  const int b_stride = as_blas_size(b.row_stride);
  const int c_stride = as_blas_size(c.row_stride);
  if (size.batch == 1) {
    check(cublasGemmEx(queue.blas, blas_operation(b), blas_operation(a), n, m, k, &scale, b.data,
                       blas_type(b), b_stride, a.data, blas_type(a), a_stride, &kept, c.data,
                       blas_type(c), c_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "cublasGemmEx");
    return;
  }
  check(cublasGemmStridedBatchedEx(queue.blas, blas_operation(b), blas_operation(a), n, m, k,
                                   &scale, b.data, blas_type(b), b_stride, b.item_stride, a.data,
                                   blas_type(a), a_stride, a.item_stride, &kept, c.data,
                                   blas_type(c), c_stride, c.item_stride, as_blas_size(size.batch),
                                   CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "cublasGemmStridedBatchedEx");
}

}  // namespace tp_plan::cuda
