#include <cmath>
#include <span>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "core/precision.hpp"

// A row's statistics are its mean (0 for RMS norm) and the reciprocal of its deviation.

namespace tp_plan::cpu {
namespace {

template <class Value>
float mean_of(std::int64_t count, const Value& value) {
  return static_cast<float>(total(count, value) / static_cast<double>(count));
}

/// Writes a row of x + addend. It is normed as it is stored, so it is rounded first.
const float* summed_row(const KernelCall& call, std::int64_t start, std::int64_t width) {
  const Shard& out = call.outputs[2];
  const float* const x = floats(call.inputs[0]) + start;
  const float* const addend = floats(call.inputs.back()) + start;
  const std::span sums(floats(out) + start, width);
  store(sums.data(), width, false, [=](std::int64_t i) { return x[i] + addend[i]; });
  std::vector<std::byte> stored(width * bytes_per_element(out.dtype()));
  narrow(out.dtype(), sums, stored.data());
  widen(out.dtype(), stored.data(), sums);
  return sums.data();
}

}  // namespace

void norm(const KernelCall& call, ThreadPool& pool) {
  const auto options = options_of<NormOptions>(call);
  const Rows rows(call.inputs[0]);
  const float* const weight = floats(call.inputs[1]);
  const bool adds = call.outputs.size() > 2;
  const bool has_bias = call.inputs.size() > (adds ? 3 : 2);
  pool.for_each(rows.count, rows.width, [&](std::int64_t row) {
    const float* const x = adds ? summed_row(call, row * rows.width, rows.width)
                                : floats(call.inputs[0]) + (row * rows.width);
    float* const y = floats(call.outputs[0]) + (row * rows.width);
    const float mean =
        options.centred ? mean_of(rows.width, [=](std::int64_t i) { return x[i]; }) : 0;
    const float variance =
        mean_of(rows.width, [=](std::int64_t i) { return (x[i] - mean) * (x[i] - mean); });
    const float inverse = 1 / std::sqrt(variance + static_cast<float>(options.epsilon));
    store(y, rows.width, false, [=](std::int64_t i) {
      return (x[i] - mean) * inverse * (weight[i] + options.weight_offset);
    });
    if (has_bias)
      store(y, rows.width, true,
            [bias = floats(call.inputs[2])](std::int64_t i) { return bias[i]; });
    floats(call.outputs[1])[2 * row] = mean;
    floats(call.outputs[1])[(2 * row) + 1] = inverse;
  });
}

void norm_backward(const KernelCall& call) {
  const auto options = options_of<NormOptions>(call);
  const Rows rows(call.inputs[0]);
  const float* const weight = floats(call.inputs[1]);
  float* const weight_gradient = start_sum(call.outputs[1]);
  float* const bias_gradient = call.outputs.size() > 2 ? start_sum(call.outputs[2]) : nullptr;
  for (std::int64_t row = 0; row < rows.count; ++row) {
    const float* const x = floats(call.inputs[0]) + (row * rows.width);
    const float* const dy = floats(call.inputs[3]) + (row * rows.width);
    const float mean = floats(call.inputs[2])[2 * row];
    const float inverse = floats(call.inputs[2])[(2 * row) + 1];
    const auto normal = [=](std::int64_t i) { return (x[i] - mean) * inverse; };
    const auto scaled = [=](std::int64_t i) { return dy[i] * (weight[i] + options.weight_offset); };
    // Normalising removes a row's mean and its scale, so the gradient's components along those two
    // directions are subtracted.
    const float shift = options.centred ? mean_of(rows.width, scaled) : 0;
    const float stretch =
        mean_of(rows.width, [=](std::int64_t i) { return scaled(i) * normal(i); });
    store(floats(call.outputs[0]) + (row * rows.width), rows.width, call.outputs[0].accumulate,
          [=](std::int64_t i) { return (scaled(i) - shift - (normal(i) * stretch)) * inverse; });
    if (call.inputs.size() > 4)
      store(floats(call.outputs[0]) + (row * rows.width), rows.width, true,
            [addend = floats(call.inputs[4]) + (row * rows.width)](std::int64_t i) {
              return addend[i];
            });
    store(weight_gradient, rows.width, true, [=](std::int64_t i) { return dy[i] * normal(i); });
    if (bias_gradient != nullptr)
      store(bias_gradient, rows.width, true, [=](std::int64_t i) { return dy[i]; });
  }
}

}  // namespace tp_plan::cpu
