#include <cmath>

#include "backend/cpu/kernels.hpp"

namespace tp_plan::cpu {

void square_sum(const KernelCall& call) {
  float* const out = start_sum(call.outputs[0]);
  if (!contributes(call)) return;
  const double squares =
      total(call.inputs[0].box.size(),
            [a = floats(call.inputs[0])](std::int64_t i) { return a[i] * a[i]; });
  *out += static_cast<float>(squares * options_of<ScaleOptions>(call).scale);
}

void adamw(const KernelCall& call) {
  const AdamWStep step(*call.context);
  const float factor = step.gradient_factor(std::sqrt(*floats(call.inputs[0])));
  float* const gradients = floats(call.outputs[0]);
  float* const first = floats(call.outputs[1]);
  float* const second = floats(call.outputs[2]);
  float* const weights = floats(call.outputs[3]);
  const std::int64_t count = call.outputs[0].box.size();
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) {
    const float gradient = gradients[i] * factor;
    gradients[i] = 0;
    first[i] += step.first_share * (gradient - first[i]);
    second[i] += step.second_share * ((gradient * gradient) - second[i]);
    weights[i] = (weights[i] * step.decay) -
                 (step.rate * first[i] / ((std::sqrt(second[i]) * step.unbias) + step.epsilon));
  }
  if (call.outputs.size() > 4) std::copy_n(weights, count, floats(call.outputs[4]));
}

void sgd(const KernelCall& call) {
  const AdamWStep step(*call.context);
  const float rate = step.learning_rate * step.gradient_factor(std::sqrt(*floats(call.inputs[0])));
  float* const gradients = floats(call.outputs[0]);
  const std::int64_t count = call.outputs[0].box.size();
  store(floats(call.outputs[1]), count, true, [=](std::int64_t i) { return -rate * gradients[i]; });
  std::fill_n(gradients, count, 0.0F);
  if (call.outputs.size() > 2) std::copy_n(floats(call.outputs[1]), count, floats(call.outputs[2]));
}

}  // namespace tp_plan::cpu
