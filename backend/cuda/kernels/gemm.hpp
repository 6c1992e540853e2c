#pragma once

#include "backend/cuda/kernels/kernels.hpp"

namespace tp_plan::cuda {

/// Row-major matrices, one for each item of a batch. Strides are in elements.
struct Matrices {
  std::byte* data = nullptr;
  DType dtype = DType::Fp32;
  std::int64_t row_stride = 0;
  std::int64_t item_stride = 0;
  bool transposed = false;

  [[nodiscard]] Matrices transpose() const {
    return {data, dtype, row_stride, item_stride, !transposed};
  }
  [[nodiscard]] Matrices from_row(std::int64_t row) const {
    return {data + (row * row_stride * bytes_per_element(dtype)), dtype, row_stride, item_stride};
  }
  /// Without the first `rows` rows and `columns` columns, counted after any transposition.
  [[nodiscard]] Matrices without(std::int64_t rows, std::int64_t columns) const {
    const std::int64_t skipped =
        transposed ? (columns * row_stride) + rows : (rows * row_stride) + columns;
    return {data + (skipped * bytes_per_element(dtype)), dtype, row_stride, item_stride,
            transposed};
  }
};

cudaDataType_t blas_type(const Matrices& matrices);
cublasOperation_t blas_operation(const Matrices& matrices);

/// Sets `c` to scale·a·b, or adds that, with sums in fp32. `c` has the type of the others, or fp32.
void gemm(const Queue& queue, const MatmulSize& size, float scale, const Matrices& a,
          const Matrices& b, const Matrices& c, bool accumulate);

}  // namespace tp_plan::cuda
