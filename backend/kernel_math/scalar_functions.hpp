#pragma once

#include <cmath>

#include "backend/kernel_math/nonlinearity.hpp"
#include "program/tensor_kernels.hpp"

// The functions of the operator `elementwise`. Where one has a kink, its slope is PyTorch's.

namespace tp_plan {

/// A function's value, and its derivatives by its three arguments.
struct ScalarResult {
  float value = 0;
  float by_a = 0;
  float by_b = 0;
  float by_c = 0;
};

constexpr float one_if(bool holds) { return holds ? 1.0F : 0.0F; }

/// Picks a if `prefers_a`. Equal arguments share the slope.
constexpr ScalarResult either(bool prefers_a, float a, float b) {
  const float share = a == b ? 0.5F : one_if(prefers_a);
  return {prefers_a ? a : b, share, 1 - share};
}

TP_PLAN_ON_ANY_DEVICE ScalarResult scalar_result(ScalarFunction function, float a, float b,
                                                 float c) {
  constexpr float kErfSlope = 1.1283791671F;  // 2 / √π
  switch (function) {
    case ScalarFunction::Copy: return {a, 1};
    case ScalarFunction::Detach: return {a};
    case ScalarFunction::Exp: return {expf(a), expf(a)};
    case ScalarFunction::Log: return {logf(a), 1 / a};
    case ScalarFunction::Abs: return {fabsf(a), one_if(a > 0) - one_if(a < 0)};
    case ScalarFunction::Sin: return {sinf(a), cosf(a)};
    case ScalarFunction::Cos: return {cosf(a), -sinf(a)};
    case ScalarFunction::Erf: return {erff(a), kErfSlope * expf(-a * a)};
    case ScalarFunction::Softplus:
      return {fmaxf(a, 0) + log1pf(expf(-fabsf(a))), 1 / (1 + expf(-a))};
    case ScalarFunction::Add: return {a + b, 1, 1};
    case ScalarFunction::Subtract: return {a - b, 1, -1};
    case ScalarFunction::Multiply: return {a * b, b, a};
    case ScalarFunction::Divide: return {a / b, 1 / b, -a / b / b};
    case ScalarFunction::Power:
      return {powf(a, b), b == 0 ? 0 : b * powf(a, b - 1), a > 0 ? powf(a, b) * logf(a) : 0};
    case ScalarFunction::Maximum: return either(a > b, a, b);
    case ScalarFunction::Minimum: return either(a < b, a, b);
    case ScalarFunction::Greater: return {one_if(a > b)};
    case ScalarFunction::Equal: return {one_if(a == b)};
    case ScalarFunction::LeakyRelu: return a > 0 ? ScalarResult{a, 1} : ScalarResult{a * b, b, a};
    case ScalarFunction::Elu:
      return a > 0 ? ScalarResult{a, 1} : ScalarResult{b * expm1f(a), b * expf(a), expm1f(a)};
    case ScalarFunction::Where: return a > 0 ? ScalarResult{b, 0, 1} : ScalarResult{c, 0, 0, 1};
    case ScalarFunction::Clamp:
      return {fminf(fmaxf(a, b), c), one_if(a >= b && a <= c), one_if(a < b), one_if(a > c)};
    case ScalarFunction::IfEqual: return a == b ? ScalarResult{c, 0, 0, 1} : ScalarResult{};
  }
  return {};
}

}  // namespace tp_plan
