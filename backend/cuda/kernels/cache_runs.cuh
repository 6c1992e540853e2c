#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "backend/cuda/kernels/runs.cuh"

// The runs of a KV cache in fp8, which is e4m3 without a scale. Values saturate at 448.

namespace tp_plan::cuda {

struct CachedFp8 {
  __nv_fp8_storage_t bits;
};

struct CachedFp8Run {
  std::uint64_t bytes = 0;
};

__device__ __forceinline__ bool is_whole_word(const CachedFp8* first, int count) {
  return count == kRun && reinterpret_cast<std::uintptr_t>(first) % sizeof(std::uint64_t) == 0;
}

/// The rest of a short run is zero.
__device__ __forceinline__ CachedFp8Run load(Span<const CachedFp8> from, std::int64_t first,
                                             int count) {
  if (is_whole_word(from.data + first, count))
    return {*reinterpret_cast<const std::uint64_t*>(from.part(first, kRun).data)};
  CachedFp8Run run;
#pragma unroll 1
  for (int i = 0; i < count; ++i) run.bytes |= std::uint64_t{from[first + i].bits} << (8 * i);
  return run;
}

__device__ __forceinline__ void store(Span<CachedFp8> to, std::int64_t first, int count,
                                      const Values& values) {
  std::uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kRun; i += 2)
    bytes |= std::uint64_t{__nv_cvt_float2_to_fp8x2({values[i], values[i + 1]}, __NV_SATFINITE,
                                                    __NV_E4M3)}
             << (8 * i);
  if (is_whole_word(to.data + first, count)) {
    *reinterpret_cast<std::uint64_t*>(to.part(first, kRun).data) = bytes;
    return;
  }
  for (int i = 0; i < count; ++i)
    to[first + i] = {static_cast<__nv_fp8_storage_t>(bytes >> (8 * i))};
}

/// A cache's run in the model's type, which holds each of its values exactly.
template <class T>
__device__ __forceinline__ Run<T> in_type(const Run<T>& run) {
  return run;
}

template <class T>
__device__ __forceinline__ Run<T> in_type(const CachedFp8Run& run) {
  Run<T> wide;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(
        static_cast<__nv_fp8x2_storage_t>(run.bytes >> (8 * i)), __NV_E4M3);
    if constexpr (std::is_same_v<T, __half>) {
      wide.words[i / 2] = with_bits_of<std::uint32_t>(pair);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      wide.words[i / 2] = with_bits_of<std::uint32_t>(__float22bfloat162_rn(__half22float2(pair)));
    } else {
      wide.set(i, __low2float(pair));
      wide.set(i + 1, __high2float(pair));
    }
  }
  return wide;
}

/// Calls `visit(Entry{})` with the type that stores a cache of `dtype` in a model of `T`.
template <class T, class Visit>
void with_cache_type(DType dtype, const Visit& visit) {
  if (dtype == DType::Fp8) {
    visit(CachedFp8{});
  } else {
    visit(T{});
  }
}

}  // namespace tp_plan::cuda
