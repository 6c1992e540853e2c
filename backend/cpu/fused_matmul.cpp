#include "backend/cpu/fused_matmul.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "backend/cpu/kernels.hpp"
#include "backend/kernel_math/fp8_scaling.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan::cpu {
namespace {

std::vector<float> rounded_to_fp8(const Shard& shard, Fp8Format format) {
  std::vector<float> values(floats(shard), floats(shard) + shard.box.size());
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  const float scale = fp8_scale(largest, format);
  for (float& value : values) value = from_fp8(to_fp8(value * scale, format), format) / scale;
  return values;
}

std::vector<float> widened_from_fp8(const Shard& shard, float factor) {
  std::vector<float> values;
  values.reserve(shard.box.size());
  for (const std::byte bits : std::span(shard.data, shard.box.size()))
    values.push_back(factor * from_fp8(std::to_integer<std::uint8_t>(bits), kE4m3));
  return values;
}

}  // namespace

void fused_matmul(const KernelCall& call, ThreadPool& pool) {
  const auto& options = options_of<MatmulOptions>(call);
  if (!options.has_addend && !options.quantised) {
    matmul(call, pool);
    return;
  }
  const MatmulInputs optional(*call.kernel);
  KernelCall plain = call;
  plain.inputs.resize(optional.bias < 0 ? 2 : 3);
  if (optional.addend >= 0) {
    store(call.outputs[0],
          [addend = floats(call.inputs[optional.addend])](std::int64_t i) { return addend[i]; });
    plain.outputs[0].accumulate = true;
  }
  std::array<std::vector<float>, 2> factors;
  for (int input = 0; options.quantised && input < 2; ++input) {
    const Shard& own = call.inputs[input];
    factors[input] = own.dtype() == DType::Byte
                         ? widened_from_fp8(own, *floats(call.inputs[optional.scale]))
                         : rounded_to_fp8(own, input == options.gradient_input ? kE5m2 : kE4m3);
    plain.inputs[input].data = reinterpret_cast<std::byte*>(factors[input].data());
  }
  matmul(plain, pool);
}

}  // namespace tp_plan::cpu
