#include "backend/cuda/kernels/launch.cuh"

// The GEMMs of all of a rank's experts in one launch, for which the host need not know the row
// counts. It suits the few rows of a decode step, where the time goes to reading the matrices.

namespace tp_plan::cuda {
namespace {

/// How many rows share one pass over a matrix.
constexpr int kSharedRows = 8;

/// The grid's y index is the expert, and each warp computes one feature of the result.
template <class T>
__global__ void __launch_bounds__(kBlock)
    expert_matmul_kernel(std::int64_t n, std::int64_t k, float scale, bool accumulate,
                         Span<const T> rows, Span<const T> matrices,
                         Span<const std::int32_t> counts, Span<const T> biases, Span<T> out) {
  const std::int64_t feature = (std::int64_t{blockIdx.x} * warps()) + warp();
  const std::int64_t expert = blockIdx.y;
  if (feature >= n || counts[expert] == 0) return;
  std::int64_t first = 0;
  for (std::int64_t earlier = 0; earlier < expert; ++earlier) first += counts[earlier];
  const std::int64_t end = first + counts[expert];
  const std::int64_t place = (expert * n) + feature;
  for (; first < end; first += kSharedRows) {
    std::array<float, kSharedRows> totals{};
    for (std::int64_t at = std::int64_t{lane()} * kRun; at < k; at += std::int64_t{kWarp} * kRun) {
      const int count = run_length(k - at);
      const Values weights = widen(load(matrices, (place * k) + at, count));
#pragma unroll
      for (int row = 0; row < kSharedRows; ++row) {
        if (first + row >= end) continue;
        const Run<T> x = load(rows, ((first + row) * k) + at, count);
        for_each_place([&](int i) { totals[row] += weights[i] * x[i]; });
      }
    }
#pragma unroll
    for (int row = 0; row < kSharedRows; ++row) {
      if (first + row >= end) continue;
      const float total = (scale * warp_reduce<Plus>(totals[row])) +
                          (biases.size > 0 ? static_cast<float>(biases[place]) : 0);
      if (lane() != 0) continue;
      T& result = out[((first + row) * n) + feature];
      result = static_cast<T>(accumulate ? static_cast<float>(result) + total : total);
    }
  }
}

}  // namespace

void expert_matmul(const Queue& queue, const KernelCall& call) {
  const Shape& matrices = call.inputs[1].box.extent;
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, {ceil_div(matrices[1], kBlock / kWarp), kBlock, matrices[0]},
           expert_matmul_kernel<T>, matrices[1], matrices[2],
           static_cast<float>(options_of<MatmulOptions>(call).scale), call.outputs[0].accumulate,
           read<T>(call, 0), read<T>(call, 1), read<std::int32_t>(call, 2), read<T>(call, 3),
           output(call, 0).as<T>());
  });
}

}  // namespace tp_plan::cuda
