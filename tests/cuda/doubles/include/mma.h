#pragma once

// Takes the place of NVIDIA's header of this name, for 16 by 16 fragments of 16-bit factors. CUDA
// does not say which lane holds which element, so here the first lane holds them all, and kernels
// cannot reach them.

#include <array>
#include <cstddef>
#include <type_traits>

namespace tp_plan::doubles {

inline constexpr int kFragmentSide = 16;
using FragmentValues = std::array<float, std::size_t{kFragmentSide} * kFragmentSide>;

/// The lanes of a warp meet, and must name the same aligned matrix. True for the first lane.
bool meet_at_matrix(const void* corner, std::size_t stride_bytes);
void fill_in_warp(FragmentValues& sums, float value);
void multiply_in_warp(FragmentValues& sums, const FragmentValues& left, const FragmentValues& right,
                      const FragmentValues& earlier);

}  // namespace tp_plan::doubles

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment {
  static_assert(m == 16 && n == 16 && k == 16, "the double has only one shape");
  static_assert(std::is_same_v<Use, accumulator> ? std::is_same_v<T, float> : sizeof(T) == 2,
                "the double has only 16-bit factors and fp32 sums");
  tp_plan::doubles::FragmentValues of_first_lane;
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& into, const T* corner,
                      unsigned stride) {
  if (!tp_plan::doubles::meet_at_matrix(corner, stride * sizeof(T))) return;
  constexpr bool kByRows = std::is_same_v<Layout, row_major>;
  for (unsigned line = 0; line < 16; ++line) {
    for (unsigned i = 0; i < 16; ++i)
      into.of_first_lane[kByRows ? (line * 16) + i : (i * 16) + line] =
          static_cast<float>(corner[(line * stride) + i]);
  }
}

inline void store_matrix_sync(float* corner, const Sums& from, unsigned stride, layout_t layout) {
  if (!tp_plan::doubles::meet_at_matrix(corner, stride * sizeof(float))) return;
  for (unsigned line = 0; line < 16; ++line) {
    for (unsigned i = 0; i < 16; ++i)
      corner[(line * stride) + i] =
          from.of_first_lane[layout == mem_row_major ? (line * 16) + i : (i * 16) + line];
  }
}

inline void fill_fragment(Sums& sums, float value) {
  tp_plan::doubles::fill_in_warp(sums.of_first_lane, value);
}

template <class T, class LeftLayout, class RightLayout>
void mma_sync(Sums& sums, const fragment<matrix_a, 16, 16, 16, T, LeftLayout>& left,
              const fragment<matrix_b, 16, 16, 16, T, RightLayout>& right, const Sums& earlier) {
  tp_plan::doubles::multiply_in_warp(sums.of_first_lane, left.of_first_lane, right.of_first_lane,
                                     earlier.of_first_lane);
}

}  // namespace nvcuda::wmma
