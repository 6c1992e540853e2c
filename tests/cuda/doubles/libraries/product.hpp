#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/dtype.hpp"
#include "tests/cuda/doubles/machine/access.hpp"

namespace tp_plan::doubles {

/// A batch of column-major matrices, as stored. Distances count elements.
struct StoredMatrices {
  const char* name = "";
  std::byte* data = nullptr;
  DType dtype = DType::Fp32;
  bool transposed = false;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t leading = 0;
  std::int64_t batch_stride = 0;
  bool is_e5m2 = false;  // else fp8 is e4m3

  [[nodiscard]] std::int64_t column_offset_bytes(std::int64_t batch, std::int64_t column) const {
    return ((batch * batch_stride) + (column * leading)) * bytes_per_element(dtype);
  }
  /// Exactly the elements, without the gaps between columns. Checks the layout.
  [[nodiscard]] Access access(Use use, std::int64_t batches) const;
};

/// C = alpha op(A) op(B) + beta C + bias, summed in fp32.
struct Product {
  StoredMatrices a;
  StoredMatrices b;
  StoredMatrices c;
  std::int64_t batches = 1;
  float alpha = 1;
  float beta = 0;
  bool tf32 = false;
  // Only cuBLASLt has these.
  std::optional<StoredMatrices> addend{};  // is read in C's place
  const std::byte* bias = nullptr;         // one value for each row, in C's type
  std::array<const float*, 2> scales{};    // of A and B, on the device

  [[nodiscard]] std::int64_t depth() const { return a.transposed ? a.rows : a.columns; }
  void run() const;
};

}  // namespace tp_plan::doubles
