#include "backend/cuda/kernels/launch.cuh"

namespace tp_plan::cuda {
namespace {

/// Each block writes one sum.
template <class T>
__global__ void __launch_bounds__(kBlock)
    square_sum_kernel(float scale, Span<const T> in, Output sums) {
  float total = 0;
  runs_across_grid(in.size, [&](std::int64_t first, int count) {
    const Run<T> x = load(in, first, count);
    float run_total = 0;
    for_each_place([&](int i) { run_total += x[i] * x[i]; });
    total += run_total;
  });
  total = block_reduce<Plus>(total);
  if (threadIdx.x == 0) store(sums, blockIdx.x, 1, {scale * total});
}

/// It is launched with a single block.
__global__ void __launch_bounds__(kBlock) total_kernel(Span<const float> terms, Output out) {
  const float total = reduce_row<Plus>(terms, 0, terms.size, [](float x) { return x; });
  if (threadIdx.x == 0) store(out, 0, 1, {total});
}

__device__ __forceinline__ bool skips_update(Span<const float> squared_norm,
                                             Span<float> gradients) {
  if (!AdamWStep::is_skipped(squared_norm[0])) return false;
  runs_across_grid(gradients.size,
                   [&](std::int64_t at, int count) { store(gradients, at, count, Values{}); });
  return true;
}

__global__ void __launch_bounds__(kBlock)
    adamw_kernel(AdamWStep step, Span<const float> squared_norm, Span<float> gradients,
                 Span<float> first_moments, Span<float> second_moments, Span<float> masters,
                 Output weights) {
  if (skips_update(squared_norm, gradients)) return;
  const float factor = step.gradient_factor(sqrtf(squared_norm[0]));
  runs_across_grid(gradients.size, [&](std::int64_t at, int count) {
    const Run<float> stored = load(gradients, at, count);
    Values first = widen(load(first_moments, at, count));
    Values second = widen(load(second_moments, at, count));
    Values master = widen(load(masters, at, count));
    for_each_place([&](int i) {
      const float gradient = stored[i] * factor;
      first[i] += step.first_share * (gradient - first[i]);
      second[i] += step.second_share * ((gradient * gradient) - second[i]);
      master[i] = (master[i] * step.decay) -
                  (step.rate * first[i] / ((sqrtf(second[i]) * step.unbias) + step.epsilon));
    });
    store(gradients, at, count, Values{});
    store(first_moments, at, count, first);
    store(second_moments, at, count, second);
    store(masters, at, count, master);
    if (weights.size > 0) store(weights, at, count, master);
  });
}

__global__ void __launch_bounds__(kBlock)
    sgd_kernel(AdamWStep step, Span<const float> squared_norm, Span<float> gradients,
               Span<float> masters, Output weights) {
  if (skips_update(squared_norm, gradients)) return;
  const float rate = step.learning_rate * step.gradient_factor(sqrtf(squared_norm[0]));
  runs_across_grid(gradients.size, [&](std::int64_t at, int count) {
    const Run<float> gradient = load(gradients, at, count);
    const Run<float> old = load(masters, at, count);
    const Values master = values_of([&](int i) { return old[i] - (rate * gradient[i]); });
    store(gradients, at, count, Values{});
    store(masters, at, count, master);
    if (weights.size > 0) store(weights, at, count, master);
  });
}

}  // namespace

void square_sum(const Queue& queue, const KernelCall& call) {
  const Output out = output(call, 0);
  const Grid grid = grid_of_values(queue, call.inputs[0].box.size());
  if (!contributes(call) || grid.blocks == 0) {
    start_sum(queue, out);
    return;
  }
  const Span<float> partials = queue.partials.part(0, grid.blocks);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid, square_sum_kernel<T>,
           static_cast<float>(options_of<ScaleOptions>(call).scale), read<T>(call, 0),
           grid.blocks == 1 ? out : output(partials));
  });
  if (grid.blocks > 1)
    launch(queue, grid_of_rows(1, grid.blocks), total_kernel, partials.read_only(), out);
}

void adamw(const Queue& queue, const KernelCall& call) {
  const std::vector<Shard>& state = call.outputs;
  launch(queue, grid_of_values(queue, state[0].box.size()), adamw_kernel, AdamWStep(call),
         read<float>(call, 0), floats(state[0]), floats(state[1]), floats(state[2]),
         floats(state[3]), output(call, 4));
}

void sgd(const Queue& queue, const KernelCall& call) {
  const std::vector<Shard>& state = call.outputs;
  launch(queue, grid_of_values(queue, state[0].box.size()), sgd_kernel, AdamWStep(call),
         read<float>(call, 0), floats(state[0]), floats(state[1]), output(call, 2));
}

}  // namespace tp_plan::cuda
