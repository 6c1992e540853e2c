#pragma once

// What nvcc gives a kernel, for a host compiler. NVIDIA's headers come first, so that the macros
// below cannot reach into them.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <source_location>

namespace tp_plan::doubles {

void wait_for_block(std::source_location where);
std::uint32_t exchange_in_warp(unsigned mask, std::uint32_t bits, int lane_mask, int width);
unsigned vote_in_warp(unsigned mask, bool vote);

inline float reciprocal_root(float x) { return 1 / std::sqrt(x); }

}  // namespace tp_plan::doubles

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#undef __global__
#undef __device__
#undef __host__
#undef __forceinline__
#undef __launch_bounds__
#undef __shared__
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time in the whole process

// Macros, as the C library may declare these names too.
#define rsqrtf(x) ::tp_plan::doubles::reciprocal_root(x)
#define __expf(x) ::expf(x)

extern uint3 threadIdx;
extern uint3 blockIdx;
extern dim3 blockDim;
extern dim3 gridDim;
inline constexpr int warpSize = 32;

inline void __syncthreads(std::source_location where = std::source_location::current()) {
  tp_plan::doubles::wait_for_block(where);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  return std::bit_cast<T>(tp_plan::doubles::exchange_in_warp(
      mask, std::bit_cast<std::uint32_t>(value), lane_mask, width));
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  return tp_plan::doubles::vote_in_warp(mask, predicate);
}

inline void __syncwarp(unsigned mask = 0xFFFFFFFFU) { tp_plan::doubles::vote_in_warp(mask, true); }

inline void __stwb(uint4* place, uint4 value) { *place = value; }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
