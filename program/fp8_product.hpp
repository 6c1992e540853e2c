#pragma once

#include <cstdint>

#include "core/arithmetic.hpp"
#include "program/kernel.hpp"

// How a GPU multiplies in fp8. It casts a to [m, k] and b to [n, k] in a workspace, each with one
// scale, since cuBLASLt takes only that order.

namespace tp_plan {

/// cuBLASLt wants n and k in multiples of this, so the casts pad them with zeros.
constexpr std::int64_t kFp8Multiple = 16;

/// Up to this size, each block of a cast finds the operand's largest value for itself, which saves
/// a launch. A decode step's operands are that small.
constexpr std::int64_t kMostValuesOfOneLaunch = 1 << 15;

/// Whether cuBLASLt can read a weight that is stored in fp8 where it lies.
constexpr bool has_fp8_multiples(const MatmulSize& size) {
  return size.n % kFp8Multiple == 0 && size.k % kFp8Multiple == 0;
}

/// Offsets in bytes.
struct Fp8Workspace {
  static constexpr std::int64_t kAlignment = 256;

  /// `is_ragged` makes room for a stored b's padded copy and for a padded result, in fp32.
  Fp8Workspace(const MatmulSize& size, bool is_b_stored, bool is_ragged)
      : n(round_up(size.n, kFp8Multiple)),
        k(round_up(size.k, kFp8Multiple)),
        b(a + round_up(size.m * k, kAlignment)),
        result(b + (is_b_stored && !is_ragged ? 0 : round_up(n * k, kAlignment))),
        bytes(result + (is_ragged ? 4 * size.m * n : 0)) {}

  std::int64_t n;  // the padded sizes
  std::int64_t k;
  std::int64_t a_scale = 0;
  std::int64_t b_scale = kAlignment;
  std::int64_t a = 2 * kAlignment;
  std::int64_t b;
  std::int64_t result;
  std::int64_t bytes;
};

}  // namespace tp_plan
