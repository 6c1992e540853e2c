#include "backend/cuda/kernels/launch.cuh"

// Outputs are [seq, heads of all samples, head size], and their log-sum-exps [those heads, seq].
namespace tp_plan::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock)
    merge_outputs_kernel(std::int64_t seq, Span<const T> part, Span<const float> part_log_sums,
                         Span<const float> log_sums, Span<float> out) {
  const std::int64_t heads = log_sums.size / seq;
  const std::int64_t width = out.size / log_sums.size;
  const std::int64_t row_runs = (width + kRun - 1) / kRun;
  across_grid(log_sums.size * row_runs, [&](std::int64_t run) {
    const std::int64_t row = run / row_runs;
    const std::int64_t column = run % row_runs * kRun;
    const int count = run_length(width - column);
    const std::int64_t at = (row % heads * seq) + (row / heads);
    const float share = 1 / (1 + __expf(log_sums[at] - part_log_sums[at]));
    const Run<T> added = load(part, (row * width) + column, count);
    const Run<float> old = load(out, (row * width) + column, count);
    store(out, (row * width) + column, count,
          values_of([&](int i) { return old[i] + (share * (added[i] - old[i])); }));
  });
}

__global__ void __launch_bounds__(kBlock)
    merge_log_sums_kernel(Span<const float> added, Span<float> log_sums) {
  across_grid(log_sums.size, [&](std::int64_t i) {
    log_sums[i] = fmaxf(log_sums[i], added[i]) + log1pf(__expf(-fabsf(log_sums[i] - added[i])));
  });
}

}  // namespace

void merge_attention(const Queue& queue, const KernelCall& call) {
  if (!call.outputs[0].accumulate) {
    for (const int i : {0, 1})
      move(queue, {call.inputs[i].box.size()}, input(call, i), {1}, output(call, i), {1});
    return;
  }
  const Shard& part = call.inputs[0];
  const Rows rows(part);
  const Span<float> log_sums = floats(call.outputs[1]);
  with_type(part.dtype(), [&]<class T>(T) {
    launch(queue, grid_of_runs(queue, rows.count * ceil_div(rows.width, kRun)),
           merge_outputs_kernel<T>, part.box.extent[0], read<T>(call, 0), read<float>(call, 1),
           log_sums.read_only(), floats(call.outputs[0]));
  });
  launch(queue, grid_of_runs(queue, rows.count), merge_log_sums_kernel, read<float>(call, 1),
         log_sums);
}

}  // namespace tp_plan::cuda
