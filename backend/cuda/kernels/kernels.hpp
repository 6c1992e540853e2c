#pragma once

#include "backend/cuda/kernels/operands.hpp"
#include "backend/cuda/kernels/queue.hpp"
#include "backend/runtime/device.hpp"

// Each function enqueues its work and returns. KernelKind lists the operands. All sums run in an
// order that is fixed by the shapes, without atomics, so that a run can be repeated to the bit.

namespace tp_plan::cuda {

/// Runs a kernel of any kind but fused attention, which belongs to the device.
void launch_kernel(const Queue& queue, const KernelCall& call);

void matmul(const Queue& queue, const KernelCall& call);
void tiled_attention(const Queue& queue, const KernelCall& call);
void tiled_attention_backward(const Queue& queue, const KernelCall& call);
void merge_attention(const Queue& queue, const KernelCall& call);
void sink(const Queue& queue, const KernelCall& call);
void sink_backward(const Queue& queue, const KernelCall& call);
void norm(const Queue& queue, const KernelCall& call);
void norm_backward(const Queue& queue, const KernelCall& call);
void activation(const Queue& queue, const KernelCall& call);
void activation_backward(const Queue& queue, const KernelCall& call);
void rotary(const Queue& queue, const KernelCall& call);
void embedding(const Queue& queue, const KernelCall& call);
void embedding_backward(const Queue& queue, const KernelCall& call);
void add(const Queue& queue, const KernelCall& call);
void sum(const Queue& queue, const KernelCall& call);
void scale(const Queue& queue, const KernelCall& call);
void dropout(const Queue& queue, const KernelCall& call);
void permute(const Queue& queue, const KernelCall& call);
void copy(const Queue& queue, const KernelCall& call);
void pack(const Queue& queue, const KernelCall& call);
void unpack(const Queue& queue, const KernelCall& call);
void join(const Queue& queue, const KernelCall& call);
void slice(const Queue& queue, const KernelCall& call);
void row_max(const Queue& queue, const KernelCall& call);
void row_sums(const Queue& queue, const KernelCall& call);
void cross_entropy(const Queue& queue, const KernelCall& call);
void cross_entropy_backward(const Queue& queue, const KernelCall& call);
void square_sum(const Queue& queue, const KernelCall& call);
void adamw(const Queue& queue, const KernelCall& call);
void sgd(const Queue& queue, const KernelCall& call);

void route(const Queue& queue, const KernelCall& call);
void route_backward(const Queue& queue, const KernelCall& call);
void dispatch(const Queue& queue, const KernelCall& call);
void combine(const Queue& queue, const KernelCall& call);
void expert_matmul(const Queue& queue, const KernelCall& call);
void expert_sum(const Queue& queue, const KernelCall& call);
void count_choices(const Queue& queue, const KernelCall& call);
void balance(const Queue& queue, const KernelCall& call);

void cache_write(const Queue& queue, const KernelCall& call);
void cached_attention(const Queue& queue, const KernelCall& call);
void last_token(const Queue& queue, const KernelCall& call);
void row_best(const Queue& queue, const KernelCall& call);
void sample(const Queue& queue, const KernelCall& call);
void latest(const Queue& queue, const KernelCall& call);
void advance(const Queue& queue, const KernelCall& call);

/// Runs any kernel of backend/portable/.
void portable_kernel(const Queue& queue, const KernelCall& call);

void reduce_peers(const Queue& queue, const PeerReduction& reduction);

// Building blocks that several of the kernels above share.

void clear(const Queue& queue, Span<std::byte> memory);
/// Prepares an output that terms will be added to, by clearing it unless it accumulates.
void start_sum(const Queue& queue, const Output& out);
/// A strided copy of the elements below `extent`. A stride of 0 repeats a value.
void move(const Queue& queue, const Shape& extent, const Input& from, const Shape& from_strides,
          const Output& to, const Shape& to_strides);
/// Adds up the rows of `terms`, each of which is as long as `out`.
void sum_rows(const Queue& queue, Span<float> terms, const Output& out);

}  // namespace tp_plan::cuda
