#pragma once

#include <mma.h>

#include <array>
#include <type_traits>

#include "backend/cuda/kernels/threads.cuh"

// A warp multiplies 16 by 16 fragments of matrices that lie in shared memory. In 16 bits it uses
// tensor cores, which sum in fp32. All lanes make the same calls.

namespace tp_plan::cuda {

constexpr int kFragment = 16;

/// A row-major matrix in shared memory. Its rows are padded, so that they start in different banks.
template <class T, int kRows, int kColumns>
struct alignas(32) Panel {
  static constexpr int kStride = kColumns + (sizeof(uint4) / sizeof(T));

  __device__ __forceinline__ T* at(int row, int column) {
    return &values[(row * kStride) + column];
  }
  /// The run of an fp32 panel that starts at a multiple of its length.
  __device__ __forceinline__ Values run_at(int row, int column) {
    static_assert(std::is_same_v<T, float>);
    const auto* const halves = reinterpret_cast<const float4*>(at(row, column));
    const float4 low = halves[0];
    const float4 high = halves[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  std::array<T, std::size_t{kRows} * kStride> values;
};

using LeftSide = nvcuda::wmma::matrix_a;
using RightSide = nvcuda::wmma::matrix_b;

#ifdef __CUDA_ARCH__
/// What wmma::load_matrix_sync does, but with the address marked as one of shared memory. nvcc 13
/// infers that for fp16 alone, and without it a fragment takes four times as many loads.
template <class Side, bool kTransposed, class Fragment>
__device__ __forceinline__ void load_shared_bf16(Fragment& fragment, const void* corner,
                                                 int stride) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(corner));
  uint4 words;
#define TP_PLAN_LOAD_FRAGMENT(side, layout)                                 \
  asm volatile("wmma.load." side ".sync.aligned." layout                    \
               ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"         \
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w) \
               : "r"(address), "r"(stride)                                  \
               : "memory")
  constexpr bool kIsLeft = std::is_same_v<Side, LeftSide>;
  if constexpr (kIsLeft && kTransposed) TP_PLAN_LOAD_FRAGMENT("a", "col");
  if constexpr (kIsLeft && !kTransposed) TP_PLAN_LOAD_FRAGMENT("a", "row");
  if constexpr (!kIsLeft && kTransposed) TP_PLAN_LOAD_FRAGMENT("b", "col");
  if constexpr (!kIsLeft && !kTransposed) TP_PLAN_LOAD_FRAGMENT("b", "row");
#undef TP_PLAN_LOAD_FRAGMENT
  fragment = with_bits_of<Fragment>(words);
}
#endif

/// A fragment of one side of a product. `row` and `column` are those of the factor, of which the
/// panel may hold the transpose.
template <class Side, class T, bool kTransposed>
struct Factor {
  template <class From>
  __device__ __forceinline__ void take(From& panel, int row, int column) {
    const T* const corner = panel.at(kTransposed ? column : row, kTransposed ? row : column);
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<T, __nv_bfloat16>)
      load_shared_bf16<Side, kTransposed>(fragment, corner, From::kStride);
    else
#endif
      nvcuda::wmma::load_matrix_sync(fragment, corner, From::kStride);
  }

  nvcuda::wmma::fragment<
      Side, kFragment, kFragment, kFragment, T,
      std::conditional_t<kTransposed, nvcuda::wmma::col_major, nvcuda::wmma::row_major>>
      fragment;
};

template <class Side, bool kTransposed>
struct Factor<Side, float, kTransposed> {
  template <class From>
  __device__ __forceinline__ void take(From& panel, int row, int column) {
    corner = panel.at(kTransposed ? column : row, kTransposed ? row : column);
    stride = From::kStride;
  }
  __device__ __forceinline__ float operator()(int row, int column) const {
    return corner[kTransposed ? (column * stride) + row : (row * stride) + column];
  }

  const float* corner;
  int stride;
};

/// A fragment of the sum of products of factors in `T`.
template <class T>
struct FragmentSum {
  __device__ __forceinline__ void clear() { nvcuda::wmma::fill_fragment(fragment, 0.0F); }
  template <class Left, class Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
    nvcuda::wmma::mma_sync(fragment, left.fragment, right.fragment, fragment);
  }
  template <class Into>
  __device__ __forceinline__ void put(Into& panel, int row, int column) const {
    nvcuda::wmma::store_matrix_sync(panel.at(row, column), fragment, Into::kStride,
                                    nvcuda::wmma::mem_row_major);
  }

  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, kFragment, kFragment, kFragment, float>
      fragment;
};

/// Tensor cores would round fp32 factors to TF32. So each lane computes half a row by itself.
template <>
struct FragmentSum<float> {
  __device__ __forceinline__ void clear() { half_row = {}; }
  template <class Left, class Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
    const int row = lane() / 2;
    const int first = lane() % 2 * kRun;
#pragma unroll 4
    for (int depth = 0; depth < kFragment; ++depth) {
      const float x = left(row, depth);
      for_each_place([&](int i) { half_row[i] += x * right(depth, first + i); });
    }
  }
  template <class Into>
  __device__ __forceinline__ void put(Into& panel, int row, int column) const {
    float* const first = panel.at(row + (lane() / 2), column + (lane() % 2 * kRun));
    for_each_place([&](int i) { first[i] = half_row[i]; });
  }

  Values half_row;
};

}  // namespace tp_plan::cuda
