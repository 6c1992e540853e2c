#pragma once

#include <cmath>

#include "backend/cuda/kernels/runs.cuh"

// How threads share out work, and combine their results.

namespace tp_plan::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = 256;  // The largest number of threads in a block.
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp() { return static_cast<int>(threadIdx.x / kWarp); }
__device__ __forceinline__ int warps() { return static_cast<int>(blockDim.x / kWarp); }

/// Shares the indices below `count` among all threads of the grid.
template <class Visit>
__device__ __forceinline__ void across_grid(std::int64_t count, const Visit& visit) {
  const std::int64_t threads = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t i = (std::int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count;
       i += threads)
    visit(i);
}

/// Calls `visit(first, count)` for this thread's runs among `size` values of the whole grid.
template <class Visit>
__device__ __forceinline__ void runs_across_grid(std::int64_t size, const Visit& visit) {
  across_grid((size + kRun - 1) / kRun,
              [&](std::int64_t run) { visit(run * kRun, run_length(size - (run * kRun))); });
}

/// Gives each block whole rows.
template <class Visit>
__device__ __forceinline__ void rows_across_blocks(std::int64_t rows, const Visit& visit) {
  for (std::int64_t row = blockIdx.x; row < rows; row += gridDim.x) visit(row);
}

/// Calls `visit(column, count)` for this thread's runs of a row that its block shares. If the row
/// starts at element `start` of its buffer, a short first run brings the others into alignment.
template <class Visit>
__device__ __forceinline__ void runs_across_block(std::int64_t width, std::int64_t start,
                                                  const Visit& visit) {
  for (std::int64_t at = (std::int64_t{threadIdx.x} * kRun) - (start % kRun); at < width;
       at += std::int64_t{blockDim.x} * kRun) {
    const std::int64_t column = at < 0 ? 0 : at;
    visit(column, static_cast<int>(at + run_length(width - at) - column));
  }
}

struct Plus {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float left, float right) const { return left + right; }
};

struct Greater {
  static constexpr float kNeutral = -INFINITY;
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
};

// All threads of the warp or the block call these, and all get the result.

template <class Combine>
__device__ __forceinline__ float warp_reduce(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = Combine()(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

template <class Combine>
__device__ __forceinline__ float block_reduce(float value) {
  __shared__ std::array<float, kBlock / kWarp> of_warp;
  value = warp_reduce<Combine>(value);
  if (warps() == 1) return value;
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  value = of_warp[0];
  for (int other = 1; other < warps(); ++other) value = Combine()(value, of_warp[other]);
  __syncthreads();  // The next call must not overwrite values that are still being read.
  return value;
}

/// The sum of the values of the earlier threads, and that of all.
struct Prefix {
  int before;
  int total;
};

__device__ __forceinline__ Prefix warp_prefix(int value) {
  Prefix prefix{0, value};
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int other = __shfl_xor_sync(kAllLanes, prefix.total, distance);
    if ((lane() & distance) != 0) prefix.before += other;
    prefix.total += other;
  }
  return prefix;
}

__device__ __forceinline__ Prefix block_prefix(int value) {
  __shared__ std::array<int, kBlock / kWarp> of_warp;
  Prefix prefix = warp_prefix(value);
  if (warps() == 1) return prefix;
  if (lane() == 0) of_warp[warp()] = prefix.total;
  __syncthreads();
  prefix.total = 0;
  for (int other = 0; other < warps(); ++other) {
    if (other < warp()) prefix.before += of_warp[other];
    prefix.total += of_warp[other];
  }
  __syncthreads();
  return prefix;
}

/// Adds up the values that the same lane has in each warp. Only the first warp gets the result.
__device__ __forceinline__ Values sum_over_warps(Values values) {
  __shared__ std::array<std::array<float, kBlock>, kRun> of_thread;
  for_each_place([&](int i) { of_thread[i][threadIdx.x] = values[i]; });
  __syncthreads();
  for (int other = 1; warp() == 0 && other < warps(); ++other)
    for_each_place([&](int i) { values[i] += of_thread[i][(other * kWarp) + lane()]; });
  __syncthreads();
  return values;
}

/// Combines `term(value)` over the `width` values of `from` that begin at `start`.
template <class Combine, class T, class Term>
__device__ __forceinline__ float reduce_row(Span<const T> from, std::int64_t start,
                                            std::int64_t width, const Term& term) {
  float result = Combine::kNeutral;
  runs_across_block(width, start, [&](std::int64_t column, int count) {
    const Run<T> run = load(from, start + column, count);
    for_each_place([&](int i) {
      if (i < count) result = Combine()(result, term(run[i]));
    });
  });
  return block_reduce<Combine>(result);
}

}  // namespace tp_plan::cuda
