#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/walk.cuh"

// Sums over some dimensions of a tensor.

namespace tp_plan::cuda {
namespace {

/// Where the results and their terms lie in the input.
struct Summation {
  Walk results;
  Walk terms;
  std::int64_t term_count;
};

/// Each lane has a run of results, whose terms are divided among the block's warps and along the
/// grid's y dimension. Each y index writes partial results of its own.
template <class T>
__global__ void __launch_bounds__(kBlock) sum_kernel(Summation sum, Span<const T> in, Output out) {
  __shared__ std::array<std::array<float, kBlock>, kRun> of_thread;
  const std::int64_t run = (std::int64_t{blockIdx.x} * kWarp) + lane();
  const bool has_run = run < sum.results.runs();
  const Walk::Place place = sum.results.run(has_run ? run : 0);
  Values totals{};
  for (std::int64_t term = (std::int64_t{blockIdx.y} * warps()) + warp();
       has_run && term < sum.term_count; term += std::int64_t{gridDim.y} * warps()) {
    const Run<T> x =
        load(in, place.other + sum.terms.element(term).other, place.count, sum.results.stride());
    for_each_place([&](int i) { totals[i] += x[i]; });
  }
  for_each_place([&](int i) { of_thread[i][threadIdx.x] = totals[i]; });
  __syncthreads();
  if (warp() != 0 || !has_run) return;
  for (int other = 1; other < warps(); ++other)
    for_each_place([&](int i) { totals[i] += of_thread[i][(other * kWarp) + lane()]; });
  store(out, (blockIdx.y * (out.elements() / gridDim.y)) + place.own, place.count, totals);
}

void sum_in_layers(const Queue& queue, const Summation& sum, std::int64_t layers, const Input& in,
                   const Output& out) {
  const Grid grid{ceil_div(sum.results.runs(), kWarp), threads_for(kWarp * sum.term_count), layers};
  with_type(in.dtype,
            [&]<class T>(T) { launch(queue, grid, sum_kernel<T>, sum, read<T>(in), out); });
}

}  // namespace

void sum_rows(const Queue& queue, Span<float> terms, const Output& out) {
  const std::int64_t width = out.elements();
  const std::int64_t rows = terms.size / width;
  sum_in_layers(queue, {Walk({width}, {1}, {1}), Walk({rows}, {1}, {width}), rows}, 1,
                input(output(terms)), out);
}

void sum(const Queue& queue, const KernelCall& call) {
  const Shape& extent = call.inputs[0].box.extent;
  const Shard& out = call.outputs[0];
  Shape strides = dense_strides(extent);
  if (const std::int64_t stride = call.inputs[0].layout->token_stride; stride > 0) {
    strides[0] = extent[1] * stride;
    strides[1] = stride;
  }
  Shape result_strides;
  Shape summed = extent;
  for (const int dim : options_of<DimensionMap>(call)) {
    result_strides.push_back(strides[dim]);
    summed[dim] = 1;
  }
  const Summation sum{Walk(out.box.extent, dense_strides(out.box.extent), result_strides),
                      Walk(summed, dense_strides(summed), strides), element_count(summed)};

  // Few results would leave most of the GPU idle, so their terms are then summed in two stages.
  constexpr std::int64_t kBlocksEach = 8;
  constexpr std::int64_t kFewestTerms = 32;
  const std::int64_t layers =
      std::min({kBlocksEach * queue.multiprocessors / ceil_div(sum.results.runs(), kWarp),
                sum.term_count / kFewestTerms, queue.partials.size / out.box.size()});
  if (layers < 2) {
    sum_in_layers(queue, sum, 1, input(call, 0), output(out));
    return;
  }
  const Span<float> partials = queue.partials.part(0, layers * out.box.size());
  sum_in_layers(queue, sum, layers, input(call, 0), output(partials));
  sum_rows(queue, partials, output(out));
}

}  // namespace tp_plan::cuda
