#include <cuda_fp8.h>

#include "backend/cuda/kernels/launch.cuh"
#include "backend/cuda/kernels/product.hpp"
#include "backend/kernel_math/fp8_scaling.hpp"
#include "program/fp8_product.hpp"

namespace tp_plan::cuda {
namespace {

using WideRun = Run<__nv_bfloat16>;
using Fp8Run = std::uint64_t;

/// A matrix in bf16, as it is stored.
struct WideMatrix : Span<const __nv_bfloat16> {
  std::int64_t rows;
  std::int64_t width;
  std::int64_t stride;

  [[nodiscard]] __host__ __device__ std::int64_t row_runs() const {
    return (width + kRun - 1) / kRun;
  }
  /// Zeros outside the matrix.
  [[nodiscard]] __device__ __forceinline__ WideRun run(std::int64_t row,
                                                       std::int64_t column) const {
    if (row >= rows || column >= width) return {};
    return load<const __nv_bfloat16>(*this, (row * stride) + column, run_length(width - column));
  }
};

/// The largest magnitude among every `step`th run from `first` on, over the whole block.
__device__ __forceinline__ float largest_of_runs(const WideMatrix& in, std::int64_t first,
                                                 std::int64_t step) {
  const std::int64_t row_runs = in.row_runs();
  float largest = 0;
  for (std::int64_t index = first; index < in.rows * row_runs; index += step) {
    const WideRun x = in.run(index / row_runs, index % row_runs * kRun);
    for_each_place([&](int i) { largest = fmaxf(largest, fabsf(x[i])); });
  }
  return block_reduce<Greater>(largest);
}

__global__ void __launch_bounds__(kBlock) largest_kernel(WideMatrix in, Span<float> of_blocks) {
  const float largest = largest_of_runs(in, (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x,
                                        std::int64_t{gridDim.x} * blockDim.x);
  if (threadIdx.x == 0) of_blocks[blockIdx.x] = largest;
}

template <bool kIsGradient, class Value>
__device__ __forceinline__ Fp8Run narrowed_run(const Value& value) {
  Fp8Run bits = 0;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const Fp8Run pair = __nv_cvt_float2_to_fp8x2(float2{value(i), value(i + 1)}, __NV_SATFINITE,
                                                 kIsGradient ? __NV_E5M2 : __NV_E4M3);
    bits |= pair << (8 * i);
  }
  return bits;
}

/// A transposing thread takes a square of runs. A warp's squares lie this many side by side, so
/// that both its loads and its stores fill whole sectors.
constexpr int kSquaresAcross = 4;
constexpr int kSquaresDown = kWarp / kSquaresAcross;

__host__ __device__ std::int64_t transposing_threads(std::int64_t out_rows, std::int64_t out_runs) {
  return ceil_div(out_runs, kSquaresDown) *
         ceil_div(out_rows, std::int64_t{kRun} * kSquaresAcross) * kWarp;
}

/// Writes rows of `out_runs` runs, and the factor that restores them. Without `maxima`, each block
/// reads the whole matrix for its largest value.
template <bool kIsGradient, bool kTransposes>
__global__ void __launch_bounds__(kBlock)
    cast_kernel(WideMatrix in, Span<const float> maxima, std::int64_t out_runs, Span<Fp8Run> out,
                Span<float> factor) {
  const float largest = maxima.size > 0
                            ? reduce_row<Greater>(maxima, 0, maxima.size, [](float x) { return x; })
                            : largest_of_runs(in, threadIdx.x, blockDim.x);
  constexpr Fp8Format kFormat = kIsGradient ? kE5m2 : kE4m3;
  const float scale = fp8_scale(largest, kFormat);
  if (blockIdx.x == 0 && threadIdx.x == 0) factor[0] = 1 / scale;
  if constexpr (!kTransposes) {
    across_grid(out.size, [&](std::int64_t index) {
      const WideRun x = in.run(index / out_runs, index % out_runs * kRun);
      out[index] = narrowed_run<kIsGradient>([&](int i) { return scale * x[i]; });
    });
  } else {
    const std::int64_t out_rows = out.size / out_runs;
    const std::int64_t warps_across = ceil_div(out_rows, std::int64_t{kRun} * kSquaresAcross);
    across_grid(transposing_threads(out_rows, out_runs), [&](std::int64_t index) {
      const std::int64_t own_warp = index / kWarp;
      const std::int64_t run = (own_warp / warps_across * kSquaresDown) + (lane() / kSquaresAcross);
      const std::int64_t column =
          ((own_warp % warps_across * kSquaresAcross) + (lane() % kSquaresAcross)) * kRun;
      if (run >= out_runs) return;
      std::array<WideRun, kRun> square;
      for_each_place([&](int i) { square[i] = in.run((run * kRun) + i, column); });
      for_each_place([&](int j) {
        if (column + j >= out_rows) return;
        out[((column + j) * out_runs) + run] =
            narrowed_run<kIsGradient>([&](int i) { return scale * square[i][j]; });
      });
    });
  }
}

__global__ void __launch_bounds__(kBlock)
    pad_kernel(Span<const std::byte> in, std::int64_t width, std::int64_t padded_width,
               Span<std::byte> out) {
  across_grid(out.size, [&](std::int64_t index) {
    const std::int64_t column = index % padded_width;
    const std::int64_t at = (index / padded_width * width) + column;
    out[index] = column < width && at < in.size ? in[at] : std::byte{};
  });
}

/// Where a cast writes: `rows` dense rows of `depth` values, and their scale.
struct CastTarget {
  std::byte* data;
  std::int64_t rows;
  std::int64_t depth;
  std::byte* scale;
};

/// `matrix` has `rows` rows of `depth` values after any transposition.
void cast_to_fp8(const Queue& queue, const Matrices& matrix, std::int64_t rows, std::int64_t depth,
                 bool is_gradient, const CastTarget& target) {
  constexpr std::int64_t kBlocksEach = 8;
  ensure(matrix.dtype == DType::Bf16, "fp8 products stand among tensors in bf16");
  if (matrix.transposed) std::swap(rows, depth);
  const WideMatrix in{{reinterpret_cast<const __nv_bfloat16*>(matrix.data),
                       ((rows - 1) * matrix.row_stride) + depth},
                      rows,
                      depth,
                      matrix.row_stride};
  Span<float> maxima;
  if (rows * depth > kMostValuesOfOneLaunch) {
    maxima = queue.partials.part(
        0, std::min(ceil_div(rows * in.row_runs(), kBlock), kBlocksEach * queue.multiprocessors));
    launch(queue, {maxima.size}, largest_kernel, in, maxima);
  }
  const std::int64_t out_runs = target.depth / kRun;
  const Span<Fp8Run> out{reinterpret_cast<Fp8Run*>(target.data), target.rows * out_runs};
  const auto straight = is_gradient ? cast_kernel<true, false> : cast_kernel<false, false>;
  const auto transposing = is_gradient ? cast_kernel<true, true> : cast_kernel<false, true>;
  launch(queue,
         grid_of_runs(queue,
                      matrix.transposed ? transposing_threads(target.rows, out_runs) : out.size),
         matrix.transposed ? transposing : straight, in, maxima.read_only(), out_runs, out,
         {reinterpret_cast<float*>(target.scale), 1});
}

Output rows_of(const Matrices& matrix, std::int64_t rows, std::int64_t width, bool accumulate) {
  const std::int64_t elements = ((rows - 1) * matrix.row_stride) + width;
  return {{{matrix.data, elements * bytes_per_element(matrix.dtype)}, matrix.dtype}, accumulate};
}

/// Adds the bias and the addend to a result whose rows were padded, and moves it to its place.
void unpad_result(const Queue& queue, const Product& product, const Matrices& padded) {
  const auto [batch, m, n, k] = product.size;
  const Output sums = rows_of(padded, m, n, true);
  const Shape strides = {padded.row_stride, 1};
  const bool accumulates = product.addend.data == product.c.data;
  if (product.bias.data != nullptr)
    move(queue, {m, n}, input(rows_of(product.bias, 1, n, false)), {0, 1}, sums, strides);
  if (product.addend.data != nullptr && !accumulates)
    move(queue, {m, n}, input(rows_of(product.addend, m, n, false)), {product.addend.row_stride, 1},
         sums, strides);
  move(queue, {m, n}, input(sums), strides, rows_of(product.c, m, n, accumulates),
       {product.c.row_stride, 1});
}

}  // namespace

void fp8_product(const Queue& queue, const Product& product, const Shard& workspace) {
  const auto [batch, m, n, k] = product.size;
  const bool is_b_stored = product.b_scale != nullptr;
  const bool is_ragged = is_b_stored ? !has_fp8_multiples(product.size) : n % kFp8Multiple != 0;
  const Fp8Workspace parts(product.size, is_b_stored, is_ragged);
  ensure(parts.bytes <= workspace.bytes(), "the plan set an fp8 product's workspace aside");
  std::byte* const base = workspace.data;
  Product narrow = product;
  narrow.size = {batch, m, parts.n, parts.k};
  narrow.a = {base + parts.a, DType::Fp8, parts.k};
  narrow.b = {base + parts.b, DType::Fp8, parts.k, 0, true};
  narrow.a_scale = base + parts.a_scale;
  cast_to_fp8(queue, product.a, m, k, product.gradient_input == 0,
              {narrow.a.data, m, parts.k, base + parts.a_scale});
  if (!is_b_stored) {
    narrow.b_scale = base + parts.b_scale;
    cast_to_fp8(queue, product.b.transpose(), n, k, product.gradient_input == 1,
                {narrow.b.data, parts.n, parts.k, base + parts.b_scale});
  } else if (is_ragged) {
    launch(queue, grid_of_runs(queue, parts.n * parts.k), pad_kernel, {product.b.data, n * k}, k,
           parts.k, {narrow.b.data, parts.n * parts.k});
  } else {
    narrow.b.data = product.b.data;
  }
  if (parts.n == n) {
    lt_product(queue, narrow);
    return;
  }
  narrow.c = {base + parts.result, DType::Fp32, parts.n};
  narrow.bias = narrow.addend = {};
  lt_product(queue, narrow);
  unpad_result(queue, product, narrow.c);
}

}  // namespace tp_plan::cuda
