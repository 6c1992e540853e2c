#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/walk.cuh"
#include "backend/runtime/batch.hpp"

namespace tp_plan::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kBlock)
    add_kernel(Walk walk, Span<const T> large, Span<const T> small, Output out) {
  across_grid(walk.runs(), [&](std::int64_t run) {
    const Walk::Place place = walk.run(run);
    const Run<T> a = load(large, place.own, place.count);
    const Run<T> b = load(small, place.other, place.count, walk.stride());
    store(out, place.own, place.count, values_of([&](int i) { return a[i] + b[i]; }));
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock)
    scale_kernel(float scale, Span<const float> scales, Span<const T> in, Output out) {
  const float factor = scale * scales[kGradientScale];
  runs_across_grid(in.size, [&](std::int64_t first, int count) {
    const Run<T> x = load(in, first, count);
    store(out, first, count, values_of([&](int i) { return factor * x[i]; }));
  });
}

/// The walk's `other` offset plus `origin` is the element's global index.
template <class T>
__global__ void __launch_bounds__(kBlock)
    dropout_kernel(Walk walk, std::int64_t origin, DropoutMask mask, Span<const T> in, Output out) {
  across_grid(walk.runs(), [&](std::int64_t run) {
    const Walk::Place place = walk.run(run);
    const Run<T> x = load(in, place.own, place.count);
    store(out, place.own, place.count, values_of([&](int i) {
            return x[i] * mask(origin + place.other + (i * walk.stride()));
          }));
  });
}

}  // namespace

void add(const Queue& queue, const KernelCall& call) {
  const Shard& large = call.inputs[0];
  const Walk walk(large.box.extent, dense_strides(large.box.extent),
                  broadcast_strides(call, large, call.inputs[1]));
  with_type(large.dtype(), [&]<class T>(T) {
    launch(queue, grid_of_runs(queue, walk.runs()), add_kernel<T>, walk, read<T>(call, 0),
           read<T>(call, 1), output(call, 0));
  });
}

void scale(const Queue& queue, const KernelCall& call) {
  const auto factor = static_cast<float>(options_of<ScaleOptions>(call).scale);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_values(queue, call.inputs[0].box.size()), scale_kernel<T>, factor,
           queue.loss_scales, read<T>(call, 0), output(call, 0));
  });
}

void dropout(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<DropoutOptions>(call);
  const Shard& in = call.inputs[0];
  if (in.box.size() == 0) return;
  const GlobalIndexing indexing =
      global_indexing(in.layout->shape, options.batch_dim, call.context->micro_batch);
  const Walk walk(in.box.extent, dense_strides(in.box.extent), indexing.strides);
  with_type(in.dtype(), [&]<class T>(T) {
    launch(queue, grid_of_runs(queue, walk.runs()), dropout_kernel<T>, walk,
           indexing.offset + dot(in.box.offset, indexing.strides), dropout_mask(call),
           read<T>(call, 0), output(call, 0));
  });
}

}  // namespace tp_plan::cuda
