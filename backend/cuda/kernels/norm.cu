#include <string>

#include "backend/cuda/kernels/launch.cuh"

// A row's statistics are its mean (0 for RMS norm) and the reciprocal of its deviation. A row is
// read from memory once, and again from the cache.

namespace tp_plan::cuda {
namespace {

/// With `addends`, a row is first summed into `sums`. Each thread then reads only what it wrote.
template <class T>
__global__ void __launch_bounds__(kBlock)
    norm_kernel(bool centred, float epsilon, float offset, TokenPlaces places, Span<const T> terms,
                Span<const T> addends, Span<T> sums, Span<const T> weights, Span<const T> biases,
                Output out, Span<float> statistics) {
  const std::int64_t width = weights.size;
  const float share = 1 / static_cast<float>(width);
  const Span<const T> in = addends.size > 0 ? Span<const T>{sums.data, sums.size} : terms;
  rows_across_blocks(statistics.size / 2, [&](std::int64_t row) {
    const std::int64_t start = places(row * width);
    if (addends.size > 0) {
      runs_across_block(width, start, [&](std::int64_t column, int count) {
        const Run<T> a = load(terms, start + column, count);
        const Run<T> b = load(addends, start + column, count);
        store(sums, start + column, count, values_of([&](int i) { return a[i] + b[i]; }));
      });
    }
    const float mean =
        centred ? share * reduce_row<Plus>(in, start, width, [](float x) { return x; }) : 0;
    const float variance = share * reduce_row<Plus>(in, start, width, [=](float x) {
                             return (x - mean) * (x - mean);
                           });
    const float inverse = rsqrtf(variance + epsilon);
    runs_across_block(width, start, [&](std::int64_t column, int count) {
      const Run<T> x = load(in, start + column, count);
      const Run<T> weight = load(weights, column, count);
      const Run<T> bias = biases.size > 0 ? load(biases, column, count) : Run<T>{};
      store(out, (row * width) + column, count, values_of([&](int i) {
              return ((x[i] - mean) * inverse * (weight[i] + offset)) + bias[i];
            }));
    });
    if (threadIdx.x == 0) {
      statistics[2 * row] = mean;
      statistics[(2 * row) + 1] = inverse;
    }
  });
}

/// The backward kernel takes rows in bands of this many, and keeps the parameters' gradients in
/// registers over a band.
constexpr int kBand = 8;

/// Normalising removes a row's mean and its scale. `shift` and `stretch` are the gradient's
/// components along those two directions, which are subtracted.
struct RowTerms {
  float mean;
  float inverse;
  float shift;
  float stretch;
};

/// Where a row of x and a row of its gradient lie.
struct RowStarts {
  std::int64_t x;
  std::int64_t gradient;
};

/// All lanes of one warp call this together.
template <class T>
__device__ __forceinline__ RowTerms row_terms(std::int64_t row, bool centred, float offset,
                                              Span<const T> x_row, Span<const T> weights,
                                              Span<const float> statistics,
                                              Span<const T> incoming) {
  const std::int64_t width = weights.size;
  const float mean = statistics[2 * row];
  const float inverse = statistics[(2 * row) + 1];
  float shift = 0;
  float stretch = 0;
  for (std::int64_t column = std::int64_t{lane()} * kRun; column < width;
       column += std::int64_t{kWarp} * kRun) {
    const int count = run_length(width - column);
    const Run<T> x = load(x_row, column, count);
    const Run<T> dy = load(incoming, (row * width) + column, count);
    const Run<T> weight = load(weights, column, count);
    for_each_place([&](int i) {
      const float scaled = dy[i] * (weight[i] + offset);
      shift += scaled;
      stretch += scaled * (x[i] - mean) * inverse;
    });
  }
  const float share = 1 / static_cast<float>(width);
  return {mean, inverse, centred ? share * warp_reduce<Plus>(shift) : 0,
          share * warp_reduce<Plus>(stretch)};
}

/// Each block writes a row of partial sums for the weight, and for the bias if there is one.
template <class T>
__global__ void __launch_bounds__(kBlock)
    norm_backward_kernel(bool centred, float offset, TokenPlaces places, Span<const T> in,
                         Span<const T> weights, Span<const float> statistics,
                         Span<const T> incoming, Span<const T> addends, TokenPlaces gradient_places,
                         Output gradient, Span<float> weight_partials, Span<float> bias_partials) {
  __shared__ std::array<RowTerms, kBand> terms;
  __shared__ std::array<RowStarts, kBand> starts;
  const std::int64_t width = weights.size;
  const std::int64_t rows = statistics.size / 2;
  rows_across_blocks((rows + kBand - 1) / kBand, [&](std::int64_t band) {
    const std::int64_t first_row = band * kBand;
    const int band_rows = rows - first_row < kBand ? static_cast<int>(rows - first_row) : kBand;
    for (int row = warp(); row < band_rows; row += warps()) {
      const std::int64_t dense = (first_row + row) * width;
      const RowTerms found =
          row_terms(first_row + row, centred, offset, in.part(places(dense), width), weights,
                    statistics, incoming);
      if (lane() != 0) continue;
      terms[row] = found;
      starts[row] = {places(dense), gradient_places(dense)};
    }
    __syncthreads();
    runs_across_block(width, 0, [&](std::int64_t column, int count) {
      const Run<T> weight = load(weights, column, count);
      Values weight_gradient{};
      Values bias_gradient{};
      for (int row = 0; row < band_rows; ++row) {
        const std::int64_t at = ((first_row + row) * width) + column;
        const Run<T> x = load(in, starts[row].x + column, count);
        const Run<T> dy = load(incoming, at, count);
        const Run<T> addend = addends.size > 0 ? load(addends, at, count) : Run<T>{};
        const RowTerms own = terms[row];
        store(gradient, starts[row].gradient + column, count, values_of([&](int i) {
                const float normal = (x[i] - own.mean) * own.inverse;
                weight_gradient[i] += dy[i] * normal;
                bias_gradient[i] += dy[i];
                const float scaled = dy[i] * (weight[i] + offset);
                return ((scaled - own.shift - (normal * own.stretch)) * own.inverse) + addend[i];
              }));
      }
      const std::int64_t at = (blockIdx.x * width) + column;
      const bool adds = band != blockIdx.x;
      store(weight_partials, at, count, weight_gradient, adds);
      if (bias_partials.size > 0) store(bias_partials, at, count, bias_gradient, adds);
    });
    __syncthreads();
  });
}

}  // namespace

void norm(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<NormOptions>(call);
  const Rows rows(call.inputs[0]);
  const bool adds = call.outputs.size() > 2;
  const bool has_bias = call.inputs.size() > (adds ? 3 : 2);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(rows.count, rows.width), norm_kernel<T>, options.centred,
           static_cast<float>(options.epsilon), options.weight_offset, TokenPlaces(call.inputs[0]),
           read<T>(call, 0), adds ? read<T>(call, call.inputs.size() - 1) : Span<const T>{},
           output(call, 2).as<T>(), read<T>(call, 1), has_bias ? read<T>(call, 2) : Span<const T>{},
           output(call, 0), floats(call.outputs[1]));
  });
}

void norm_backward(const Queue& queue, const KernelCall& call) {
  constexpr std::int64_t kBlocksEach = 4;
  const auto& options = options_of<NormOptions>(call);
  const Rows rows(call.inputs[0]);
  const bool has_bias = call.outputs.size() > 2;
  const std::int64_t room = queue.partials.size / (has_bias ? 2 : 1);
  if (rows.width > room) {
    throw RunError("a norm over " + std::to_string(rows.width) + " values is wider than the " +
                   std::to_string(room) + " that a GPU rank takes");
  }
  const std::int64_t blocks = std::min(
      {ceil_div(rows.count, kBand), kBlocksEach * queue.multiprocessors, room / rows.width});
  const Span<float> weight_partials = queue.partials.part(0, blocks * rows.width);
  const Span<float> bias_partials = queue.partials.part(room, has_bias ? blocks * rows.width : 0);
  with_type(call.inputs[0].dtype(), [&]<class T>(T) {
    launch(queue, grid_of_rows(blocks, rows.width), norm_backward_kernel<T>, options.centred,
           options.weight_offset, TokenPlaces(call.inputs[0]), read<T>(call, 0), read<T>(call, 1),
           read<float>(call, 2), read<T>(call, 3), read<T>(call, 4), TokenPlaces(call.outputs[0]),
           output(call, 0), weight_partials, bias_partials);
  });
  sum_rows(queue, weight_partials, output(call, 1));
  if (has_bias) sum_rows(queue, bias_partials, output(call, 2));
}

}  // namespace tp_plan::cuda
