#include <cmath>

#include "backend/cpu/kernels.hpp"
#include "backend/cpu/math.hpp"
#include "backend/nonlinearity.hpp"

namespace tp_plan::cpu {
namespace {

struct HostMath {
  [[gnu::always_inline]] static float exp(float x) { return exponential(x); }
  static float erfc(float x) { return std::erfc(x); }
  static float tanh(float x) { return std::tanh(x); }
};

/// Works in runs that stay in the first-level cache, so that the function is evaluated once.
constexpr std::int64_t kRun = 1024;

template <Nonlinearity Function>
void evaluate_run(const float* x, float limit, std::int64_t count, float* values, float* slopes) {
  if (slopes == nullptr) {
    for (std::int64_t i = 0; i < count; ++i)
      values[i] = evaluate<Function, HostMath>(x[i], limit).value;
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    const ValueAndSlope both = evaluate<Function, HostMath>(x[i], limit);
    values[i] = both.value;
    slopes[i] = both.slope;
  }
}

void evaluate_run(const ActivationOptions& options, const float* x, std::int64_t count,
                  float* values, float* slopes) {
  with_function(options.function, [&](auto function) {
    evaluate_run<function()>(x, options.limit, count, values, slopes);
  });
}

}  // namespace

void activation(const KernelCall& call) {
  const auto options = options_of<ActivationOptions>(call);
  const std::int64_t size = call.inputs[0].box.size();
  for (std::int64_t start = 0; start < size; start += kRun) {
    const std::int64_t count = std::min(kRun, size - start);
    float* const y = floats(call.outputs[0]) + start;
    evaluate_run(options, floats(call.inputs[0]) + start, count, y, nullptr);
    if (call.inputs.size() > 1) {
      store(y, count, false, [=, up = floats(call.inputs[1]) + start](std::int64_t i) {
        return y[i] * multiplier(options, up[i]).value;
      });
    }
  }
}

void activation_backward(const KernelCall& call) {
  const auto options = options_of<ActivationOptions>(call);
  std::array<float, kRun> values{};
  std::array<float, kRun> slopes{};
  const std::int64_t size = call.inputs[0].box.size();
  for (std::int64_t start = 0; start < size; start += kRun) {
    const std::int64_t count = std::min(kRun, size - start);
    const float* const dy = floats(call.inputs[0]) + start;
    evaluate_run(options, floats(call.inputs[1]) + start, count, values.data(), slopes.data());
    if (call.inputs.size() > 2) {
      const float* const up = floats(call.inputs[2]) + start;
      store(slopes.data(), count, false,
            [&](std::int64_t i) { return slopes[i] * multiplier(options, up[i]).value; });
      store(floats(call.outputs[1]) + start, count, call.outputs[1].accumulate,
            [&](std::int64_t i) { return dy[i] * values[i] * multiplier(options, up[i]).slope; });
    }
    store(floats(call.outputs[0]) + start, count, call.outputs[0].accumulate,
          [&](std::int64_t i) { return dy[i] * slopes[i]; });
  }
}

}  // namespace tp_plan::cpu
