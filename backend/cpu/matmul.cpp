#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"

namespace tp_plan::cpu {

void matmul(const KernelCall& call) {
  const auto& options = options_of<MatmulOptions>(call);
  const Shard& out = call.outputs[0];
  const auto [batch, m, n, k] = matmul_size(call.inputs[0].box.extent, out.box.extent, options);
  const bool has_bias = call.inputs.size() > 2;
  for (std::int64_t row = 0; has_bias && row < batch * m; ++row) {
    store(floats(out) + (row * n), n, out.accumulate,
          [bias = floats(call.inputs[2])](std::int64_t i) { return bias[i]; });
  }
  for (std::int64_t item = 0; item < batch; ++item) {
    gemm(
        {m, n, k}, static_cast<float>(options.scale),
        {floats(call.inputs[0]) + (item * m * k), options.transpose_a ? m : k, options.transpose_a},
        {floats(call.inputs[1]) + (item * k * n), options.transpose_b ? k : n, options.transpose_b},
        {floats(out) + (item * m * n), n}, out.accumulate || has_bias);
  }
}

void expert_matmul(const KernelCall& call) {
  const Shape& matrices = call.inputs[1].box.extent;
  const std::int64_t n = matrices[1];
  const std::int64_t k = matrices[2];
  const bool has_bias = call.inputs.size() > 3;
  for (std::int64_t expert = 0, first = 0; expert < matrices[0]; ++expert) {
    const std::int64_t rows = ids(call.inputs[2])[expert];
    if (rows == 0) continue;
    const Matrix out{floats(call.outputs[0]) + (first * n), n};
    for (std::int64_t row = 0; has_bias && row < rows; ++row)
      std::copy_n(floats(call.inputs[3]) + (expert * n), n, out.row(row));
    gemm({rows, n, k}, 1, {floats(call.inputs[0]) + (first * k), k},
         {floats(call.inputs[1]) + (expert * n * k), k, true}, out, has_bias);
    first += rows;
  }
}

}  // namespace tp_plan::cpu
