#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cpu/loops.hpp"
#include "backend/cpu/thread_pool.hpp"
#include "backend/runtime/kernel_call.hpp"

// The CPU's kernels, all in fp32. KernelKind lists their operands. Those that take most of a
// training step's time share their work with the rank's thread pool.

namespace tp_plan::cpu {

void matmul(const KernelCall& call, ThreadPool& pool);
void attention(const KernelCall& call, ThreadPool& pool);
void attention_backward(const KernelCall& call, ThreadPool& pool);
void merge_attention(const KernelCall& call);
void sink(const KernelCall& call);
void sink_backward(const KernelCall& call);
void norm(const KernelCall& call, ThreadPool& pool);
void norm_backward(const KernelCall& call);
void activation(const KernelCall& call, ThreadPool& pool);
void activation_backward(const KernelCall& call, ThreadPool& pool);
void rotary(const KernelCall& call);
void embedding(const KernelCall& call);
void embedding_backward(const KernelCall& call);
void add(const KernelCall& call);
void sum(const KernelCall& call);
void scale(const KernelCall& call);
void dropout(const KernelCall& call);
void permute(const KernelCall& call);
void copy(const KernelCall& call);
void pack(const KernelCall& call);
void unpack(const KernelCall& call);
void join(const KernelCall& call);
void slice(const KernelCall& call);
void row_max(const KernelCall& call, ThreadPool& pool);
void row_sums(const KernelCall& call, ThreadPool& pool);
void cross_entropy(const KernelCall& call);
void cross_entropy_backward(const KernelCall& call, ThreadPool& pool);
void square_sum(const KernelCall& call, ThreadPool& pool);
void adamw(const KernelCall& call, ThreadPool& pool);
void sgd(const KernelCall& call);

void route(const KernelCall& call);
void route_backward(const KernelCall& call);
void dispatch(const KernelCall& call);
void combine(const KernelCall& call);
void expert_matmul(const KernelCall& call, ThreadPool& pool);
void expert_sum(const KernelCall& call);
void count_choices(const KernelCall& call);
void balance(const KernelCall& call);

void cache_write(const KernelCall& call);
void cached_attention(const KernelCall& call, ThreadPool& pool);
void last_token(const KernelCall& call);
void row_best(const KernelCall& call);
void sample(const KernelCall& call);
void latest(const KernelCall& call);
void advance(const KernelCall& call);

/// Runs any kernel of backend/portable/.
void portable_kernel(const KernelCall& call, ThreadPool& pool);

/// Computes the softmax in place, and returns the log-sum-exp.
float softmax(float* scores, std::int64_t count);

inline float* floats(const Shard& shard) { return reinterpret_cast<float*>(shard.data); }
inline std::int32_t* integers(const Shard& shard) {
  return reinterpret_cast<std::int32_t*>(shard.data);
}
inline const std::int32_t* ids(const Shard& shard) { return integers(shard); }

template <class Value>
void store(const Shard& out, const Value& value) {
  store(floats(out), out.box.size(), out.accumulate, value);
}

/// Prepares an output that a kernel will add terms to, by clearing it unless it accumulates.
inline float* start_sum(const Shard& out) {
  if (!out.accumulate) std::fill_n(floats(out), out.box.size(), 0.0F);
  return floats(out);
}

}  // namespace tp_plan::cpu
