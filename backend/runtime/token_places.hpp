#pragma once

#include <cstdint>

#include "backend/runtime/kernel_call.hpp"

namespace tp_plan {

/// Where a shard's values lie, given that its layout may have a `token_stride`.
struct TokenPlaces {
  explicit TokenPlaces(const Shard& shard) {
    const Shape& extent = shard.box.extent;
    if (extent.size() > 2) width = element_count(extent.slice(2, extent.size()));
    stride = shard.layout->token_stride > 0 ? shard.layout->token_stride : width;
  }

  /// The place of the value that would have this index if the shard were dense.
  [[nodiscard]] constexpr std::int64_t operator()(std::int64_t index) const {
    return stride == width ? index : index + (index / width * (stride - width));
  }

  std::int64_t width = 1;   // the values of one token
  std::int64_t stride = 1;  // from one token's first value to the next token's
};

/// From a shard's first value to its last, with the gaps between its tokens.
inline std::int64_t spanned_bytes(const Shard& shard) {
  if (shard.layout->token_stride == 0 || shard.box.size() == 0) return shard.bytes();
  return (TokenPlaces(shard)(shard.box.size() - 1) + 1) * bytes_per_element(shard.dtype());
}

}  // namespace tp_plan
