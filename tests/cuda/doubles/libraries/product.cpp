#include "tests/cuda/doubles/libraries/product.hpp"

#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "tests/cuda/doubles/machine/numbers.hpp"
#include "tests/cuda/doubles/machine/violation.hpp"

namespace tp_plan::doubles {
namespace {

float round_to_tf32(float value) {
  if (std::isnan(value)) return value;  // rounding would carry a NaN's bits into the sign
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000U) & ~0x1fffU);
}

void load_column(const StoredMatrices& matrices, const std::byte* stored, std::span<float> to) {
  if (matrices.dtype != DType::Fp8) {
    load_floats(matrices.dtype, stored, to);
    return;
  }
  std::transform(stored, stored + to.size(), to.begin(), [&](std::byte bits) -> float {
    return __half(__nv_cvt_fp8_to_halfraw(std::to_integer<__nv_fp8_storage_t>(bits),
                                          matrices.is_e5m2 ? __NV_E5M2 : __NV_E4M3));
  });
}

/// Dense, with the index that is summed over running fastest.
std::vector<float> pack(const StoredMatrices& matrices, std::int64_t batch, bool depth_in_rows,
                        bool tf32) {
  const std::int64_t rows = matrices.rows;
  std::vector<float> packed(rows * matrices.columns);
  if (packed.empty()) return packed;
  std::vector<float> column(rows);
  for (std::int64_t j = 0; j < matrices.columns; ++j) {
    const std::byte* stored = matrices.data + matrices.column_offset_bytes(batch, j);
    if (depth_in_rows) {
      load_column(matrices, stored, std::span(packed).subspan(j * rows, rows));
      continue;
    }
    load_column(matrices, stored, column);
    for (std::int64_t i = 0; i < rows; ++i) packed[(i * matrices.columns) + j] = column[i];
  }
  if (tf32) std::ranges::transform(packed, packed.begin(), round_to_tf32);
  return packed;
}

// The hottest loop, and it touches only the packed copies.
__attribute__((no_sanitize("address", "undefined"))) float packed_dot(const float* left,
                                                                      const float* right,
                                                                      std::int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::int64_t i = 0; i < count; ++i) sum += left[i] * right[i];
  return sum;
}

}  // namespace

Access StoredMatrices::access(Use use, std::int64_t batches) const {
  require(leading >= std::max<std::int64_t>(1, rows),
          "the leading dimension of {} is {}, but it has {} rows", name, leading, rows);
  const std::int64_t width = bytes_per_element(dtype);
  require_aligned(name, data, width);
  const bool dense = leading == rows;
  const std::int64_t runs = dense ? 1 : columns;
  const std::int64_t run_bytes = rows * (dense ? columns : 1) * width;
  std::vector<ByteRange> ranges;
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    for (std::int64_t run = 0; run < runs; ++run) {
      const auto begin = std::bit_cast<std::uintptr_t>(data) + column_offset_bytes(batch, run);
      ranges.push_back({begin, begin + run_bytes});
    }
  }
  Access result = scattered_access(name, use, std::move(ranges));
  require(use == Use::Read || result.bytes() == batches * runs * run_bytes,
          "the batches of {} overlap", name);
  return result;
}

void Product::run() const {
  const std::int64_t k = depth();
  const StoredMatrices& added = addend ? *addend : c;
  float factor = alpha;
  for (const float* scale : scales) factor *= scale == nullptr ? 1 : *scale;
  std::vector<float> biases(c.rows);
  if (bias != nullptr) load_floats(c.dtype, bias, biases);
  std::vector<float> column(c.rows);
  for (std::int64_t batch = 0; batch < batches; ++batch) {
    const std::vector<float> left = pack(a, batch, a.transposed, tf32);
    const std::vector<float> right = pack(b, batch, !b.transposed, tf32);
    for (std::int64_t j = 0; j < c.columns; ++j) {
      std::byte* stored = c.data + c.column_offset_bytes(batch, j);
      if (beta != 0) load_floats(c.dtype, added.data + added.column_offset_bytes(batch, j), column);
      for (std::int64_t i = 0; i < c.rows; ++i) {
        const float sum =
            (factor * packed_dot(left.data() + (i * k), right.data() + (j * k), k)) + biases[i];
        column[i] = beta == 0 ? sum : sum + (beta * column[i]);
      }
      store_floats(c.dtype, column, stored);
    }
  }
}

}  // namespace tp_plan::doubles
