#include "backend/cuda/kernels/expert_pieces.cuh"
#include "backend/cuda/kernels/launch.cuh"

// The sum of each expert's rows, which is the gradient of its bias.

namespace tp_plan::cuda {
namespace {

/// The grid's y index is the expert. Each lane has a run of features, and the warps share the rows.
template <class T>
__global__ void __launch_bounds__(kBlock)
    expert_sum_kernel(HeldExperts experts, std::int64_t width, Span<const T> rows,
                      Span<const std::int32_t> counts, Output out) {
  const ExpertPiece piece = find_piece(experts, counts, kWholeExpert, static_cast<int>(blockIdx.y));
  const std::int64_t column = ((std::int64_t{blockIdx.x} * kWarp) + lane()) * kRun;
  const int count = column < width ? run_length(width - column) : 0;
  Values totals{};
  for (int row = warp(); count > 0 && row < piece.rows; row += warps()) {
    const Run<T> x = load(rows, ((piece.first_row + row) * width) + column, count);
    for_each_place([&](int i) { totals[i] += x[i]; });
  }
  totals = sum_over_warps(totals);
  if (warp() == 0 && count > 0) store(out, (piece.expert * width) + column, count, totals);
}

}  // namespace

void expert_sum(const Queue& queue, const KernelCall& call) {
  const HeldExperts experts(call, call.outputs[0]);
  if (experts.count == 0) return;
  const std::int64_t width = call.inputs[0].box.extent.back();
  const std::int64_t rows_each = ceil_div(call.kernel->routing->expected_rows, experts.count);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue,
           {ceil_div(width, std::int64_t{kWarp} * kRun), threads_for(kWarp * rows_each),
            experts.count},
           expert_sum_kernel<T>, experts, width, read<T>(call, 0), read<std::int32_t>(call, 1),
           output(call, 0));
  });
}

}  // namespace tp_plan::cuda
