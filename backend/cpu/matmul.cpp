#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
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
  const Shape& matrices = call.inputs[1].box.extent;
  const std::int64_t n = matrices[1];
  const std::int64_t k = matrices[2];
  for (std::int64_t expert = 0, first = 0; expert < matrices[0]; ++expert) {
    const std::int64_t rows = ids(call.inputs[2])[expert];
    if (rows == 0) continue;
    const BiasedGemm problem{
        {rows, n, k},
        static_cast<float>(options_of<MatmulOptions>(call).scale),
        {floats(call.inputs[0]) + (first * k), k},
        {floats(call.inputs[1]) + (expert * n * k), k, true},
        {floats(call.outputs[0]) + (first * n), n},
        call.inputs.size() > 3 ? floats(call.inputs[3]) + (expert * n) : nullptr,
        call.outputs[0].accumulate};
    problem.compute(pool);
    first += rows;
  }
}

}  // namespace tp_plan::cpu
