#include "commands/common/tensor_comparison.hpp"

#include <algorithm>
#include <cmath>

#include "backend/runtime/dump.hpp"

namespace tp_plan {
namespace {

/// The tolerance in a 16-bit type, as a number of its rounding errors.
constexpr double kRoundings = 16;
/// The same for products in fp8, whose gradients are rounded to e5m2.
constexpr double kFp8Roundings = 4;

/// Errors are relative, but a gradient that is zero in exact arithmetic, such as that of a key
/// bias, holds only rounding noise. So each gradient's error is divided by at least this share of
/// the largest gradient. In 16 bits, that allows an error of one rounding of the largest.
double gradient_floor(DType dtype) { return dtype != DType::Fp32 ? 1 / kRoundings : 1e-2; }

double largest_magnitude(const HostTensor& tensor) {
  double largest = 0;
  for (const float value : tensor.values) largest = std::max<double>(largest, std::abs(value));
  return largest;
}

double largest_difference(const HostTensor& reference, const HostTensor& actual) {
  if (reference.shape != actual.shape) return INFINITY;
  double largest = 0;
  for (std::size_t i = 0; i < reference.values.size(); ++i) {
    const double difference = std::abs(static_cast<double>(reference.values[i]) - actual.values[i]);
    if (!std::isfinite(difference)) return INFINITY;
    largest = std::max(largest, difference);
  }
  return largest;
}

}  // namespace

double verify_tolerance(DType dtype) {
  // Both runs round to the same values of fp8, except where bf16's errors tip one over.
  if (dtype == DType::Fp8) return kFp8Roundings * 0x1p-3;
  if (!is_half(dtype)) return 1e-4;
  return kRoundings * (dtype == DType::Bf16 ? 0x1p-8 : 0x1p-11);
}

Verification compare_tensors(const HostTensors& reference, const HostTensors& actual, DType dtype) {
  double largest_gradient = 0;
  for (const auto& [name, tensor] : reference) {
    if (name.starts_with(kGradientPrefix))
      largest_gradient = std::max(largest_gradient, largest_magnitude(tensor));
  }
  Verification verification{{}, verify_tolerance(dtype)};
  for (const auto& [name, tensor] : reference) {
    const auto other = actual.find(name);
    const double difference =
        other == actual.end() ? INFINITY : largest_difference(tensor, other->second);
    const double scale =
        std::max(largest_magnitude(tensor),
                 name.starts_with(kGradientPrefix) ? gradient_floor(dtype) * largest_gradient : 0);
    verification.deviations.push_back(
        {name, difference == 0 || std::isinf(difference) ? difference : difference / scale});
  }
  std::ranges::stable_sort(verification.deviations, std::greater<>(), &Deviation::error);
  return verification;
}

}  // namespace tp_plan
