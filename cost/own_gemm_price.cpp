#include "cost/own_gemm_price.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/kernel_price.hpp"
#include "program/fp8_product.hpp"
#include "program/kernel_sizes.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan {
namespace {

/// A cast reads its operand twice, for the largest value and to round it, and writes one byte for
/// each value. None of that overlaps with the product, which then reads that byte.
double own_fp8_seconds(Signature signature, GemmSizes sizes, const DeviceSpec& device) {
  constexpr double kCastBytes = 5;
  constexpr double kUsualBytes = 4;  // that the signature has for a value that is converted
  const auto k = static_cast<double>(sizes.k);
  double values = 0;
  double launches = 0;
  for (int input = 0; input < sizes.fp8_casts; ++input) {
    const double own = static_cast<double>(input == 0 ? sizes.m : sizes.n) * k;
    values += own;
    launches += own > kMostValuesOfOneLaunch ? 2 : 1;
  }
  double bytes = kCastBytes * values;
  if (sizes.fp8_casts == 1 && !has_fp8_multiples(sizes)) {
    launches += 1;
    bytes += 2 * static_cast<double>(sizes.n) * k;
  }
  if (sizes.n % kFp8Multiple != 0) {
    launches += 1;
    bytes += 2 * sizeof(float) * sizes.results();
  }
  // The casts pad the operands, and leave both with k as their rows' length.
  sizes.n = round_up(sizes.n, kFp8Multiple);
  sizes.k = round_up(sizes.k, kFp8Multiple);
  sizes.transpose_a = false;
  signature.sizes = sizes.list();
  signature.bytes = std::llround(
      std::max(1.0, static_cast<double>(signature.bytes) - ((kUsualBytes - 1) * values)));
  return kernel_seconds(KernelKind::Matmul, signature, device) +
         (launches * device.rates(KernelKind::Copy).latency_s) +
         traffic_seconds(bytes, KernelKind::Copy, device);
}

}  // namespace

void add_own_gemm_sizes(const Kernel& kernel, Signature& signature) {
  GemmSizes sizes = GemmSizes::of(signature.sizes);
  std::int64_t MatmulSize::* const side = padded_side(kernel);
  if (signature.dtype == DType::Fp8 && sizes.batch == 1 && !kernel.routing) {
    sizes.fp8_casts = kernel.inputs[1].layout.packed_bits > 0 ? 1 : 2;
  } else if (side != nullptr && tail_of(sizes.*side) > 0) {
    sizes.has_tail = true;
    sizes.*side = round_up(sizes.*side, kAlignedSide);
  }
  signature.sizes = sizes.list();
}

double own_gemm_seconds(const Signature& signature, const DeviceSpec& device) {
  const GemmSizes sizes = GemmSizes::of(signature.sizes);
  if (sizes.fp8_casts > 0) return own_fp8_seconds(signature, sizes, device);
  return kernel_seconds(KernelKind::Matmul, signature, device) +
         (sizes.has_tail ? device.rates(KernelKind::Matmul).latency_s : 0);
}

}  // namespace tp_plan
