#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "core/names.hpp"
#include "core/sharding.hpp"

namespace tp_plan {

/// What a device can compute. Beside each: inputs -> outputs, with optional ones in brackets.
enum class KernelKind : std::uint8_t {
  Matmul,              // a, b, [bias] -> a·b + bias
  Attention,           // q, k, v -> out, log-sum-exp, workspace
  AttentionBackward,   // q, k, v, out, log-sum-exp, d out -> workspace, d q, d k, d v
  Norm,                // x, weight, [bias] -> y, statistics
  NormBackward,        // x, weight, statistics, d y -> d x, d weight, [d bias]
  Activation,          // x, [up] -> f(x)·up
  ActivationBackward,  // d y, x, [up] -> d x, [d up]
  Rotary,              // x, positions -> y
  Embedding,           // ids, table -> rows, or zeros for ids that another rank holds
  EmbeddingBackward,   // ids, d rows -> d table
  Add,                 // a, b -> a + b, with b repeated along the dimensions that it lacks
  Sum,                 // a -> a summed over the dimensions that the output lacks
  Permute,             // a -> a with its dimensions in another order
  Copy,                // a -> a in a sharding that needs no communication
  Pack,                // a -> a padded chunk for each member of a group
  Unpack,              // a padded chunk from each member -> a
  Zero,                // -> zeros
  Dropout,             // a -> a, masked and rescaled
  RowMax,              // logits -> each row's maximum
  RowSums,       // logits, labels, maxima -> each row's Σexp and label logit, less the maximum
  CrossEntropy,  // labels, maxima, sums -> loss, each row's maximum and sum
  CrossEntropyBackward,  // logits, labels, maxima and sums -> d logits
  SquareSum,             // a -> scale·Σa², counting a copied tensor once
  Scale,                 // a -> scale·a, as the first gradient: times the gradient scale
  AdamW,                 // squared gradient norm -> gradient (cleared), moments, master, [weight]
  TiledAttention,        // as Attention, in the steps of core/attention.hpp
  TiledAttentionBackward,
  MergeAttention,  // out, log-sum-exp of more keys -> out and log-sum-exp so far
  Route,           // logits -> each token's experts, weights and rows; each expert's count
  RouteBackward,   // logits, experts, weights, rows, results, d out -> d weights, d logits
  Dispatch,        // x, rows, [weights] -> a copy of each token in each of its rows
  Combine,         // results, rows, [weights] -> the sum of each token's rows
  Sgd,             // squared gradient norm -> gradient (cleared), master, [weight]
};
constexpr auto enum_names(KernelKind) {
  return name_list("matmul", "attention", "attention_backward", "norm", "norm_backward",
                   "activation", "activation_backward", "rotary", "embedding", "embedding_backward",
                   "add", "sum", "permute", "copy", "pack", "unpack", "zero", "dropout", "row_max",
                   "row_sums", "cross_entropy", "cross_entropy_backward", "square_sum", "scale",
                   "adamw", "tiled_attention", "tiled_attention_backward", "merge_attention",
                   "route", "route_backward", "dispatch", "combine", "sgd");
}

constexpr bool is_tiled_attention(KernelKind kind) {
  return kind == KernelKind::TiledAttention || kind == KernelKind::TiledAttentionBackward;
}
constexpr bool is_attention_backward(KernelKind kind) {
  return kind == KernelKind::AttentionBackward || kind == KernelKind::TiledAttentionBackward;
}
constexpr bool is_attention(KernelKind kind) {
  return kind == KernelKind::Attention || is_tiled_attention(kind) || is_attention_backward(kind);
}

enum class Nonlinearity : std::uint8_t { Relu, Gelu, GeluTanh, Silu, Tanh, Sigmoid };
constexpr auto enum_names(Nonlinearity) {
  return name_list("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid");
}

/// Operands are [batch, m, k] · [batch, k, n] -> [batch, m, n], each letter a run of dimensions.
struct MatmulOptions {
  int batch_dims = 0;
  int m_dims = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  double scale = 1;  // not of the bias
};

/// A mask that depends only on the seed, the step, the layer, `salt` and the global index.
struct DropoutOptions {
  double probability = 0;
  int salt = 0;
  int batch_dim = -1;
  int seq_dim = -1;
  int zigzag_ranks = 1;
};

/// Which part of the whole attention a kernel of context parallelism is. Only dropout needs it.
struct AttentionPart {
  RankStride ring{};
  int turn = 0;  // the keys come from this many places back in the ring
  /// Or else: a dimension of heads that this many ranks have cut further, within tp's shards.
  int exchanged_dim = -1;
  int exchanging = 1;
};

/// Queries are [tokens, kv heads, (group,) head size]; tokens are batch and sequence in any order.
struct AttentionOptions {
  int seq_dim = 0;
  bool causal = true;
  double scale = 1;
  DropoutOptions dropout;
  AttentionPart part{};
};

/// Query rows that a CPU holds scores for at a time, which keeps its memory linear.
constexpr std::int64_t kAttentionTile = 64;

struct NormOptions {
  bool centred = true;  // layer norm, rather than RMS norm
  double epsilon = 0;
};

struct RotaryOptions {
  int seq_dim = 0;
  std::vector<float> frequencies;  // negated to rotate back
};

/// For each dimension of the smaller or the permuted operand, its place in the first input.
using DimensionMap = InlineVector<int, kMaxRank>;

/// Chunk i holds what this rank's box has in common with member i's box under `other`.
struct PackOptions {
  Group group;
  Sharding other;
};

struct EmbeddingOptions {
  std::int64_t padding_id = -1;  // this row gets no gradient
};

/// A token takes the experts of its highest logits, weighted by their softmax.
struct RouteOptions {
  int top_k = 1;
  bool normalised = true;     // the softmax is over the chosen experts only
  std::int64_t capacity = 0;  // rows for one expert; later tokens are dropped, and get row -1
};

struct ScaleOptions {
  double scale = 1;
};

using KernelOptions = std::variant<std::monostate, MatmulOptions, AttentionOptions, NormOptions,
                                   Nonlinearity, RotaryOptions, DimensionMap, PackOptions,
                                   DropoutOptions, EmbeddingOptions, ScaleOptions, RouteOptions>;

struct MatmulSize {
  std::int64_t batch, m, n, k;
};
MatmulSize matmul_size(const Shape& a, const Shape& product, const MatmulOptions& options);

struct AttentionSize {
  std::int64_t batch, seq, kv_heads, group, head_size;
};
AttentionSize attention_size(const Shape& query, const AttentionOptions& options);

}  // namespace tp_plan
