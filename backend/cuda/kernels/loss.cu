#include "backend/cuda/kernels/launch.cuh"
#include "program/model_io.hpp"

// Cross-entropy over logits of which this rank may hold only some classes.

namespace tp_plan::cuda {
namespace {

struct Classes {
  explicit Classes(const Shard& logits)
      : first(logits.box.offset.back()), count(logits.box.extent.back()), places(logits) {}
  [[nodiscard]] __device__ std::int64_t start_of(std::int64_t row) const {
    return places(row * count);
  }

  std::int64_t first;
  std::int64_t count;
  TokenPlaces places;
};

template <class T>
__global__ void __launch_bounds__(kBlock)
    row_max_kernel(Classes classes, Span<const T> logits, Span<float> maxima) {
  rows_across_blocks(maxima.size, [&](std::int64_t row) {
    const float most = reduce_row<Greater>(logits, classes.start_of(row), classes.count,
                                           [](float x) { return x; });
    if (threadIdx.x == 0) maxima[row] = most;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    row_sums_kernel(Classes classes, Span<const T> logits, Span<const std::int32_t> labels,
                    Span<const float> maxima, Span<float> sums) {
  rows_across_blocks(maxima.size, [&](std::int64_t row) {
    const std::int64_t start = classes.start_of(row);
    const float most = maxima[row];
    const float total =
        reduce_row<Plus>(logits, start, classes.count, [=](float x) { return __expf(x - most); });
    if (threadIdx.x != 0) return;
    const std::int64_t column = labels[row] - classes.first;
    const bool is_here = column >= 0 && column < classes.count;
    sums[2 * row] = total;
    sums[(2 * row) + 1] = is_here ? static_cast<float>(logits[start + column]) - most : 0;
  });
}

/// It is launched with a single block.
__global__ void __launch_bounds__(kBlock)
    cross_entropy_kernel(Span<const float> scales, Span<const std::int32_t> labels,
                         Span<const float> maxima, Span<const float> sums, Output loss,
                         Span<float> normalisers) {
  float total = 0;
  across_grid(labels.size, [&](std::int64_t row) {
    normalisers[2 * row] = maxima[row];
    normalisers[(2 * row) + 1] = sums[2 * row];
    if (labels[row] != kNoLabel) total += logf(sums[2 * row]) - sums[(2 * row) + 1];
  });
  total = block_reduce<Plus>(total);
  if (threadIdx.x == 0) store(loss, 0, 1, {total * scales[kLabelScale]});
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    cross_entropy_backward_kernel(Classes classes, Span<const float> scales, Span<const T> logits,
                                  Span<const std::int32_t> labels, Span<const float> normalisers,
                                  TokenPlaces gradient_places, Output gradient) {
  rows_across_blocks(labels.size, [&](std::int64_t row) {
    const std::int64_t start = classes.start_of(row);
    const std::int64_t written = gradient_places(row * classes.count);
    const std::int64_t target = labels[row] - classes.first;
    const float weight = labels[row] == kNoLabel ? 0 : scales[kLabelScale] * scales[kGradientScale];
    const float most = normalisers[2 * row];
    const float share = weight / normalisers[(2 * row) + 1];
    runs_across_block(classes.count, start, [&](std::int64_t column, int count) {
      const Run<T> x = load(logits, start + column, count);
      store(gradient, written + column, count, values_of([&](int i) {
              return (share * __expf(x[i] - most)) - (column + i == target ? weight : 0);
            }));
    });
  });
}

Grid grid_of_logits(const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  return grid_of_rows(rows.count, rows.width);
}

}  // namespace

void row_max(const Queue& queue, const KernelCall& call) {
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_logits(call), row_max_kernel<T>, Classes(call.inputs[0]),
           read<T>(call, 0), floats(call.outputs[0]));
  });
}

void row_sums(const Queue& queue, const KernelCall& call) {
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_logits(call), row_sums_kernel<T>, Classes(call.inputs[0]),
           read<T>(call, 0), read<std::int32_t>(call, 1), read<float>(call, 2),
           floats(call.outputs[0]));
  });
}

void cross_entropy(const Queue& queue, const KernelCall& call) {
  launch(queue, {1, threads_for(call.inputs[0].box.size())}, cross_entropy_kernel,
         queue.loss_scales, read<std::int32_t>(call, 0), read<float>(call, 1), read<float>(call, 2),
         output(call, 0), floats(call.outputs[1]));
}

void cross_entropy_backward(const Queue& queue, const KernelCall& call) {
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_logits(call), cross_entropy_backward_kernel<T>, Classes(call.inputs[0]),
           queue.loss_scales, read<T>(call, 0), read<std::int32_t>(call, 1), read<float>(call, 2),
           TokenPlaces(call.outputs[0]), output(call, 0));
  });
}

}  // namespace tp_plan::cuda
