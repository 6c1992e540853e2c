#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

// The two formats of fp8, and the scale that brings a tensor into their range.

namespace tp_plan {

struct Fp8Format {
  int mantissa_bits;
  int exponent_bias;
  int top_exponent;  // the largest value is 1.75 times this power of two
};

/// For weights and activations.
constexpr Fp8Format kE4m3{3, 7, 8};
/// For gradients, which need range more than precision.
constexpr Fp8Format kE5m2{2, 15, 15};

/// The factor for a tensor whose largest magnitude is `largest`. As a power of two it changes no
/// mantissa, so a shard is rounded as its whole tensor would be, apart from its smallest values.
/// It is NaN after an overflow, which a saturating cast would otherwise hide.
constexpr float fp8_scale(float largest, Fp8Format format) {
  constexpr int kBias = 127;
  // The reciprocals of two scales are multiplied, and must not underflow.
  constexpr int kMostShift = 60;
  const int exponent = static_cast<int>(std::bit_cast<std::uint32_t>(largest) >> 23U) - kBias;
  if (exponent > kBias) return std::numeric_limits<float>::quiet_NaN();
  const int shift = format.top_exponent - 1 - exponent;
  return std::bit_cast<float>(
      static_cast<std::uint32_t>((shift < kMostShift ? shift : kMostShift) + kBias) << 23U);
}

/// Rounds to nearest with ties to even, and saturates, as a GPU's cast does.
inline std::uint8_t to_fp8(float value, Fp8Format format) {
  if (std::isnan(value)) return 0x7FU;
  const std::uint32_t sign = std::signbit(value) ? 0x80U : 0;
  const auto power = [](int exponent) { return static_cast<float>(1U << exponent); };
  const float size = std::min(std::abs(value), 1.75F * power(format.top_exponent));
  const float in_least_normals = size * power(format.exponent_bias - 1);
  if (in_least_normals < 1)
    return sign | std::lrint(in_least_normals * power(format.mantissa_bits));
  const int dropped = 23 - format.mantissa_bits;
  const std::uint32_t bits =
      std::bit_cast<std::uint32_t>(size) - ((127U - format.exponent_bias) << 23U);
  return sign | ((bits + ((1U << (dropped - 1)) - 1) + ((bits >> dropped) & 1U)) >> dropped);
}

/// For the results of `to_fp8`, which are never infinite.
inline float from_fp8(std::uint8_t bits, Fp8Format format) {
  const int magnitude = bits & 0x7F;
  if (magnitude == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  const int exponent = magnitude >> format.mantissa_bits;
  const int one = 1 << format.mantissa_bits;
  const float size =
      std::ldexp(static_cast<float>((magnitude % one) + (exponent > 0 ? one : 0)),
                 std::max(exponent, 1) - format.exponent_bias - format.mantissa_bits);
  return bits >= 0x80 ? -size : size;
}

}  // namespace tp_plan
