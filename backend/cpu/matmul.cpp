#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/kernel_math/held_experts.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan::cpu {
namespace {

struct BiasedGemm {
  GemmSize size;
  float scale;
  Matrix a, b, c;
  const float* bias;  // Null if there is no bias.
  bool accumulate;

  void compute() const {
    for (std::int64_t row = 0; bias != nullptr && row < size.m; ++row)
      store(c.row(row), size.n, accumulate, [own = bias](std::int64_t i) { return own[i]; });
    gemm(size, scale, a, b, c, accumulate || bias != nullptr);
  }

  /// The threads split the result's longer side, so that the operand which all of them read is the
  /// smaller one.
  void compute(ThreadPool& pool) const {
    constexpr std::int64_t kStrip = 16;  // This many floats fill a cache line.
    const bool by_rows = size.m > size.n;
    const std::int64_t side = by_rows ? size.m : size.n;
    const std::int64_t cost = size.k * (kStrip + (by_rows ? size.n : size.m));
    pool.share(ceil_div(side, kStrip), cost, [&](std::int64_t first, std::int64_t end) {
      const std::int64_t rows = by_rows ? first * kStrip : 0;
      const std::int64_t columns = by_rows ? 0 : first * kStrip;
      BiasedGemm part{size,
                      scale,
                      a.without(rows, 0),
                      b.without(0, columns),
                      c.without(rows, columns),
                      bias == nullptr ? nullptr : bias + columns,
                      accumulate};
      (by_rows ? part.size.m : part.size.n) = std::min(side, end * kStrip) - (first * kStrip);
      part.compute();
    });
  }
};

}  // namespace

void matmul(const KernelCall& call, ThreadPool& pool) {
  const auto& options = options_of<MatmulOptions>(call);
  const Shard& out = call.outputs[0];
  const auto [batch, m, n, k] = matmul_size(call.inputs[0].box.extent, out.box.extent, options);
  for (std::int64_t item = 0; item < batch; ++item) {
    const BiasedGemm problem{
        {m, n, k},
        static_cast<float>(options.scale),
        {floats(call.inputs[0]) + (item * m * k), options.transpose_a ? m : k, options.transpose_a},
        {floats(call.inputs[1]) + (item * k * n), options.transpose_b ? k : n, options.transpose_b},
        {floats(out) + (item * m * n), n},
        call.inputs.size() > 2 ? floats(call.inputs[2]) : nullptr,
        out.accumulate};
    problem.compute(pool);
  }
}

void expert_matmul(const KernelCall& call, ThreadPool& pool) {
  const auto& options = options_of<MatmulOptions>(call);
  const auto scale = static_cast<float>(options.scale);
  const Shard& out = call.outputs[0];
  const bool is_outer = options.transpose_a;
  const HeldExperts experts(call, is_outer ? out : call.inputs[1]);
  const std::int64_t width = call.inputs[0].box.extent.back();
  const std::int64_t n = out.box.extent.back();
  if (is_outer) start_sum(out);
  std::int64_t first = 0;
  for (int expert = 0; expert < experts.count; ++expert) {
    const std::int64_t rows = experts.rows_of(expert, ids(call.inputs[2]));
    if (rows == 0) continue;
    const Matrix a{floats(call.inputs[0]) + (first * width), width, is_outer};
    const std::int64_t matrix = expert * width * n;
    if (is_outer) {
      const Matrix b{floats(call.inputs[1]) + (first * n), n};
      BiasedGemm{{width, n, rows}, scale, a, b, {floats(out) + matrix, n}, nullptr, true}.compute(
          pool);
    } else {
      const Matrix b{floats(call.inputs[1]) + matrix, options.transpose_b ? width : n,
                     options.transpose_b};
      const float* const bias =
          call.inputs.size() > 3 ? floats(call.inputs[3]) + (expert * n) : nullptr;
      BiasedGemm{{rows, n, width}, scale, a, b, {floats(out) + (first * n), n}, bias,
                 out.accumulate}
          .compute(pool);
    }
    first += rows;
  }
}

void expert_sum(const KernelCall& call) {
  const HeldExperts experts(call, call.outputs[0]);
  const std::int64_t width = call.inputs[0].box.extent.back();
  float* const sums = start_sum(call.outputs[0]);
  const float* row = floats(call.inputs[0]);
  for (int expert = 0; expert < experts.count; ++expert) {
    for (int left = experts.rows_of(expert, ids(call.inputs[1])); left > 0; --left, row += width)
      store(sums + (expert * width), width, true, [row](std::int64_t i) { return row[i]; });
  }
}

}  // namespace tp_plan::cpu
