#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend/kernel_math/nonlinearity.hpp"
#include "backend/runtime/kernel_call.hpp"

// The kernels of this folder are written once, and compiled for each device. A kernel is a function
// of a `Device`, which has:
//
//   memory(shard)                             the operand as this device holds it
//   run(work, items, width, inputs, outputs)  calls work(team, item) for each item, in any order
//   gemm(size, scale, a, b, c)                a batch of GEMMs
//
// A *team* is the threads that share one item: a block of up to `width` on a GPU, and one thread on
// a CPU. All of its threads make the same calls, and all but `finish` end with a barrier:
//
//   each(n, visit)                            calls visit(i) for i below n, in any order
//   finish(n, visit)                          the same, where no later step reads the results
//   sum(n, term), max(n, term)                give their result to all threads
//
// Operands are read as in(k)[i] or in(k).id(i), and written with out(k).put(i, value), which adds
// if the operand accumulates, or out(k).put_id(i, id). floats(k, first, count) is a part of an fp32
// output.

namespace tp_plan::portable {

struct Memory {
  std::byte* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::Fp32;
  bool accumulate = false;

  [[nodiscard]] Memory from(std::int64_t first) const {
    return {data + (first * bytes_per_element(dtype)), count - first, dtype, accumulate};
  }
  [[nodiscard]] Memory adding(bool adds = true) const { return {data, count, dtype, adds}; }
};

/// Row-major matrices that lie `item_stride` apart.
struct MatrixBatch {
  Memory memory;
  std::int64_t row_stride = 0;
  std::int64_t item_stride = 0;
  bool transposed = false;

  [[nodiscard]] MatrixBatch transpose() const {
    return {memory, row_stride, item_stride, !transposed};
  }
};

/// The most inputs, and the most outputs, of one run.
constexpr int kMostOperands = kMostResidualSources + 3;

template <class Device>
std::vector<Memory> memories(const Device& device, const std::vector<Shard>& shards) {
  std::vector<Memory> all;
  all.reserve(shards.size());
  for (const Shard& shard : shards) all.push_back(device.memory(shard));
  return all;
}

/// Runs `work` on the call's own operands.
template <class Device, class Work>
void run_call(const Device& device, const KernelCall& call, const Work& work, std::int64_t items,
              std::int64_t width) {
  device.run(work, items, width, memories(device, call.inputs), memories(device, call.outputs));
}

/// The elements of one token, in a tensor that starts with seq and batch.
inline std::int64_t token_width(const Shard& shard) {
  return shard.box.size() / (shard.box.extent[0] * shard.box.extent[1]);
}

constexpr std::int64_t lesser(std::int64_t one, std::int64_t other) {
  return one < other ? one : other;
}

}  // namespace tp_plan::portable
