#include <mma.h>

#include <cstdint>

#include "doubles/device_language.hpp"
#include "tests/cuda/doubles/kernels/block.hpp"

namespace tp_plan::doubles {
namespace {

constexpr unsigned kEveryLane = 0xFFFFFFFFU;

bool is_first_lane() { return threadIdx.x % kLanes == 0; }

// Its indices are constants, and the sanitizers would make it twenty times slower.
[[gnu::no_sanitize("address", "undefined")]] void add_product(float* sums, const float* left,
                                                              const float* right) {
  for (int row = 0; row < kFragmentSide; ++row) {
    for (int depth = 0; depth < kFragmentSide; ++depth) {
      const float x = left[(row * kFragmentSide) + depth];
#pragma omp simd
      for (int column = 0; column < kFragmentSide; ++column)
        sums[(row * kFragmentSide) + column] += x * right[(depth * kFragmentSide) + column];
    }
  }
}

}  // namespace

bool meet_at_matrix(const void* corner, std::size_t stride_bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(corner);
  Block& block = Block::running();
  if (address % 32 != 0) block.fail("a fragment's matrix is not aligned to 32 bytes");
  if (stride_bytes % 16 != 0) block.fail("a fragment's rows are no multiple of 16 bytes apart");
  // Each lane reads from the next, so that all of them must take part.
  const auto own = static_cast<std::uint32_t>(address + (stride_bytes << 20U));
  if (block.meet_in_warp({kEveryLane, own, static_cast<int>((threadIdx.x + 1) % kLanes)}) != own)
    block.fail("divergence: the lanes of a warp name different matrices for a fragment");
  return is_first_lane();
}

void fill_in_warp(FragmentValues& sums, float value) {
  if (is_first_lane()) sums.fill(value);
}

void multiply_in_warp(FragmentValues& sums, const FragmentValues& left, const FragmentValues& right,
                      const FragmentValues& earlier) {
  if (vote_in_warp(kEveryLane, true) != kEveryLane)
    Block::running().fail("divergence: only some lanes of a warp multiply fragments");
  if (!is_first_lane()) return;
  sums = earlier;
  add_product(sums.data(), left.data(), right.data());
}

}  // namespace tp_plan::doubles
