#include <cmath>
#include <numeric>

#include "backend/cpu/kernels.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan::cpu {
namespace {

/// A 16-bit copy of the weights is written even then, as the device narrows it from its scratch.
bool skips_update(const KernelCall& call, std::size_t master) {
  if (!AdamWStep::is_skipped(*floats(call.inputs[0]))) return false;
  const std::int64_t count = call.outputs[0].box.size();
  std::fill_n(floats(call.outputs[0]), count, 0.0F);
  if (call.outputs.size() > master + 1)
    std::copy_n(floats(call.outputs[master]), count, floats(call.outputs[master + 1]));
  return true;
}

}  // namespace

void square_sum(const KernelCall& call, ThreadPool& pool) {
  float* const out = start_sum(call.outputs[0]);
  if (!contributes(call)) return;
  // The number of parts is fixed, so that the sum does not depend on the number of threads.
  std::array<double, 32> parts{};
  const std::int64_t count = call.inputs[0].box.size();
  const std::int64_t each = ceil_div(count, std::ssize(parts));
  pool.for_each(std::ssize(parts), each, [&](std::int64_t part) {
    const std::int64_t first = std::min(count, part * each);
    parts[part] =
        total(std::min(each, count - first),
              [a = floats(call.inputs[0]) + first](std::int64_t i) { return a[i] * a[i]; });
  });
  const double squares = std::accumulate(parts.begin(), parts.end(), 0.0);
  *out += static_cast<float>(squares * options_of<ScaleOptions>(call).scale);
}

void adamw(const KernelCall& call, ThreadPool& pool) {
  if (skips_update(call, 3)) return;
  const AdamWStep step(call);
  const float factor = step.gradient_factor(std::sqrt(*floats(call.inputs[0])));
  pool.share(call.outputs[0].box.size(), 4, [&](std::int64_t start, std::int64_t end) {
    float* const gradients = floats(call.outputs[0]) + start;
    float* const first = floats(call.outputs[1]) + start;
    float* const second = floats(call.outputs[2]) + start;
    float* const weights = floats(call.outputs[3]) + start;
    for_each_index(end - start, [=](std::int64_t i) {
      const float gradient = gradients[i] * factor;
      gradients[i] = 0;
      first[i] += step.first_share * (gradient - first[i]);
      second[i] += step.second_share * ((gradient * gradient) - second[i]);
      weights[i] = (weights[i] * step.decay) -
                   (step.rate * first[i] / ((std::sqrt(second[i]) * step.unbias) + step.epsilon));
    });
    if (call.outputs.size() > 4) std::copy_n(weights, end - start, floats(call.outputs[4]) + start);
  });
}

void sgd(const KernelCall& call) {
  if (skips_update(call, 1)) return;
  const AdamWStep step(call);
  const float rate = step.learning_rate * step.gradient_factor(std::sqrt(*floats(call.inputs[0])));
  float* const gradients = floats(call.outputs[0]);
  const std::int64_t count = call.outputs[0].box.size();
  store(floats(call.outputs[1]), count, true, [=](std::int64_t i) { return -rate * gradients[i]; });
  std::fill_n(gradients, count, 0.0F);
  if (call.outputs.size() > 2) std::copy_n(floats(call.outputs[1]), count, floats(call.outputs[2]));
}

}  // namespace tp_plan::cpu
