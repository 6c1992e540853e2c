#include "backend/cuda/kernels/launch.cuh"

namespace tp_plan::cuda {
namespace {

/// The frequencies are passed as a kernel argument, whose size is limited. So one launch rotates at
/// most this many pairs of a head.
constexpr int kMostPairs = 128;

struct Rotation {
  std::int64_t tokens;
  std::int64_t tokens_per_position;  // This many consecutive tokens share a position.
  std::int64_t in_stride;            // from token to token
  std::int64_t out_stride;
  std::int64_t heads;
  std::int64_t head_size;
  std::int64_t first_feature;
  std::int64_t half;  // Half of the number of features that are rotated.
  std::int64_t first_pair;
  int pairs;
  bool interleaved;
  float amplitude;
  std::int32_t offset;
  std::array<float, kMostPairs> frequencies;
};

/// A block finds a token's angles once, for all its heads.
template <class T>
__global__ void __launch_bounds__(kBlock)
    rotary_kernel(const __grid_constant__ Rotation rotation, Span<const std::int32_t> positions,
                  Span<const T> in, Output out) {
  __shared__ std::array<float, kMostPairs> cosines;
  __shared__ std::array<float, kMostPairs> sines;
  const int head_runs = (rotation.pairs + kRun - 1) / kRun;
  rows_across_blocks(rotation.tokens, [&](std::int64_t token) {
    const auto position = static_cast<float>(
        positions[token / rotation.tokens_per_position % positions.size] + rotation.offset);
    for (auto pair = static_cast<int>(threadIdx.x); pair < head_runs * kRun; pair += blockDim.x) {
      sincosf(position * rotation.frequencies[pair], &sines[pair], &cosines[pair]);
      sines[pair] *= rotation.amplitude;
      cosines[pair] *= rotation.amplitude;
    }
    __syncthreads();
    const std::int64_t from = token * rotation.in_stride;
    const std::int64_t to = token * rotation.out_stride;
    for (std::int64_t run = threadIdx.x; run < rotation.heads * head_runs; run += blockDim.x) {
      const int pair = static_cast<int>(run % head_runs) * kRun;
      const int count = run_length(rotation.pairs - pair);
      const std::int64_t start = (run / head_runs * rotation.head_size) + rotation.first_feature;
      if (rotation.interleaved) {
        for (int done = 0; done < count; done += kRun / 2) {
          const std::int64_t at = start + (2 * (rotation.first_pair + pair + done));
          const int features = run_length(std::int64_t{2} * (count - done));
          const Run<T> x = load(in, from + at, features);
          store(out, to + at, features, values_of([&](int i) {
                  const int own = pair + done + (i / 2);
                  return (x[i] * cosines[own]) +
                         ((i % 2 == 0 ? -1.0F : 1.0F) * x[i ^ 1] * sines[own]);
                }));
        }
        continue;
      }
      const std::int64_t at = start + rotation.first_pair + pair;
      const Run<T> x = load(in, from + at, count);
      const Run<T> y = load(in, from + at + rotation.half, count);
      store(out, to + at, count, values_of([&](int i) {
              return (x[i] * cosines[pair + i]) - (y[i] * sines[pair + i]);
            }));
      store(out, to + at + rotation.half, count, values_of([&](int i) {
              return (y[i] * cosines[pair + i]) + (x[i] * sines[pair + i]);
            }));
    }
    __syncthreads();
  });
}

}  // namespace

void rotary(const Queue& queue, const KernelCall& call) {
  const auto& options = options_of<RotaryOptions>(call);
  const Box& box = call.outputs[0].box;
  const std::int64_t tokens = box.extent[0] * box.extent[1];
  const std::int64_t half = std::ssize(options.frequencies);
  const std::int64_t size = box.extent.back();
  const std::int64_t heads = box.size() / tokens / size;
  const std::int64_t in_stride = TokenPlaces(call.inputs[0]).stride;
  const std::int64_t out_stride = TokenPlaces(call.outputs[0]).stride;
  const auto pass = [&](std::int64_t first, std::int64_t end) {
    if (first < end && call.inputs[0].data != call.outputs[0].data)
      move(queue, {tokens, heads, end - first}, from_element(input(call, 0), first),
           {in_stride, size, 1}, from_element(output(call, 0), first), {out_stride, size, 1});
  };
  pass(0, options.first_feature);
  pass(options.first_feature + (2 * half), size);
  for (std::int64_t first = 0; first < half; first += kMostPairs) {
    const auto pairs = static_cast<int>(std::min<std::int64_t>(kMostPairs, half - first));
    Rotation rotation{tokens,
                      options.seq_dim == 0 ? box.extent[1] : 1,
                      in_stride,
                      out_stride,
                      heads,
                      size,
                      options.first_feature,
                      half,
                      first,
                      pairs,
                      options.interleaved,
                      options.amplitude,
                      options.offset,
                      {}};
    std::copy_n(options.frequencies.begin() + first, pairs, rotation.frequencies.begin());
    with_type(call.inputs[0].dtype(), [&]<class T>(T) {
      launch(queue, grid_of_rows(tokens, heads * pairs), rotary_kernel<T>, rotation,
             read<std::int32_t>(call, 1), read<T>(call, 0), output(call, 0));
    });
  }
}

}  // namespace tp_plan::cuda
