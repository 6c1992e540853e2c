#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstring>
#include <type_traits>

#include "backend/cuda/enqueue.cuh"
#include "backend/cuda/kernels/operands.hpp"

// A thread works on a run of consecutive values. A run that is complete and aligned is loaded and
// stored in 16-byte accesses. At the edges of odd shapes, it is accessed value by value.

namespace tp_plan::cuda {

constexpr int kRun = 8;
using Values = std::array<float, kRun>;

template <class To, class From>
__device__ __forceinline__ To with_bits_of(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

/// A run's values, still packed in the words that were loaded. Unpacking them later lets a thread
/// issue all its loads before it waits for the first.
template <class T>
struct Run {
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kAccesses = kRun * sizeof(T) / sizeof(uint4);
  using Bits = std::conditional_t<kPerWord == 1, std::uint32_t, std::uint16_t>;

  [[nodiscard]] __device__ __forceinline__ T stored(int i) const {
    return with_bits_of<T>(static_cast<Bits>(words[i / kPerWord] >> (16 * (i % kPerWord))));
  }
  __device__ __forceinline__ float operator[](int i) const { return static_cast<float>(stored(i)); }
  /// Each element may be set only once.
  __device__ __forceinline__ void set(int i, T value) {
    words[i / kPerWord] |= std::uint32_t{with_bits_of<Bits>(value)} << (16 * (i % kPerWord));
  }

  std::array<std::uint32_t, kRun / kPerWord> words{};
};

__device__ __forceinline__ bool is_aligned(const void* place) {
  return reinterpret_cast<std::uintptr_t>(place) % sizeof(uint4) == 0;
}

/// The length of the next run, if `left` values remain.
__device__ __forceinline__ int run_length(std::int64_t left) {
  return left < kRun ? static_cast<int>(left) : kRun;
}

/// Loads `count` values that are `stride` apart. The rest of the run is zero.
template <class T>
__device__ __forceinline__ Run<std::remove_const_t<T>> load(Span<T> from, std::int64_t first,
                                                            int count, std::int64_t stride = 1) {
  Run<std::remove_const_t<T>> run;
  if (count == kRun && stride == 1 && is_aligned(from.data + first)) {
    const auto* const source = reinterpret_cast<const uint4*>(from.part(first, kRun).data);
#pragma unroll
    for (int i = 0; i < run.kAccesses; ++i) {
      const uint4 four = source[i];
      run.words[4 * i] = four.x;
      run.words[(4 * i) + 1] = four.y;
      run.words[(4 * i) + 2] = four.z;
      run.words[(4 * i) + 3] = four.w;
    }
    return run;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) run.set(i, from[first + (i * stride)]);
  }
  return run;
}

/// Calls `visit(i)` for each element of a run. Unrolling keeps runs in registers.
template <class Visit>
__device__ __forceinline__ void for_each_place(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) visit(i);
}

template <class Value>
__device__ __forceinline__ Values values_of(const Value& value) {
  Values values;
  for_each_place([&](int i) { values[i] = value(i); });
  return values;
}

template <class T>
__device__ __forceinline__ Values widen(const Run<T>& run) {
  return values_of([&](int i) { return run[i]; });
}

template <class T>
__device__ __forceinline__ void store(Span<T> to, std::int64_t first, int count, Values values,
                                      bool accumulate = false) {
  if (accumulate) {
    const Run<T> earlier = load(to, first, count);
    for_each_place([&](int i) { values[i] += earlier[i]; });
  }
  if (count == kRun && is_aligned(to.data + first)) {
    Run<T> run;
    for_each_place([&](int i) { run.set(i, static_cast<T>(values[i])); });
    auto* const destination = reinterpret_cast<uint4*>(to.part(first, kRun).data);
#pragma unroll
    for (int i = 0; i < run.kAccesses; ++i) {
      // This is an ordinary 16-byte store. In some kernels, nvcc would split a plain assignment
      // into four stores.
      __stwb(destination + i, uint4{run.words[4 * i], run.words[(4 * i) + 1],
                                    run.words[(4 * i) + 2], run.words[(4 * i) + 3]});
    }
    return;
  }
  for_each_place([&](int i) {
    if (i < count) to[first + i] = static_cast<T>(values[i]);
  });
}

__device__ __forceinline__ void store(const Output& to, std::int64_t first, int count,
                                      const Values& values) {
  if (to.dtype == DType::Bf16) {
    store(to.as<__nv_bfloat16>(), first, count, values, to.accumulate);
  } else if (to.dtype == DType::Fp16) {
    store(to.as<__half>(), first, count, values, to.accumulate);
  } else {
    store(to.as<float>(), first, count, values, to.accumulate);
  }
}

}  // namespace tp_plan::cuda
