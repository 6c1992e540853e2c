#pragma once

#include <cstdint>
#include <string_view>

#include "core/enum_table.hpp"
#include "program/kernel_work.hpp"
#include "program/sequence_work.hpp"

namespace tp_plan {

/// What a device can compute. Beside each: inputs -> outputs, with optional ones in brackets.
enum class KernelKind : std::uint8_t {
  Matmul,              // a, b, [bias], [addend], [b's scale] -> their result, [workspace]
  Attention,           // q, k, v -> out, log-sum-exp, workspace
  AttentionBackward,   // q, k, v, out, log-sum-exp, d out -> workspace, d q, d k, d v
  Norm,                // x, weight, [bias], [addend] -> y, statistics, [the sum that is normed]
  NormBackward,        // x, weight, statistics, d y, [d x so far] -> d x, d weight, [d bias]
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
  TiledAttention,        // as Attention, but in tiles: see program/attention.hpp
  TiledAttentionBackward,
  MergeAttention,  // out, log-sum-exp of more keys -> out and log-sum-exp so far
  Route,           // logits, [bias] -> each token's experts, weights and rows; each expert's count
  RouteBackward,   // logits, experts, weights, rows, results, d out -> d weights, d logits
  Dispatch,        // x, rows, [weights] -> a copy of each token in each of its rows
  Combine,         // results, rows, [weights] -> the sum of each token's rows
  ExpertMatmul,    // a, b, counts, [biases] -> as Matmul, for each expert and its rows
  ExpertSum,       // rows, counts -> the sum of each expert's rows
  CountChoices,    // experts, labels -> how often each sequence's labelled tokens chose each expert
  Balance,         // logits, labels, those counts -> d logits and terms of the balancing loss
  Sgd,             // squared gradient norm -> gradient (cleared), master, [weight]
  AttentionSink,   // out, log-sum-exp, sinks -> both, as if each head had one more key, of no value
  AttentionSinkBackward,  // out, log-sum-exp, sinks, d out -> d sinks
  Join,                   // a, b -> each row of a and then b's, which may serve several of a's
  Slice,                  // a -> some consecutive features of each row
  // Inference kernels. program/generation.hpp defines the lengths and the sampled tokens.
  CacheWrite,       // keys or values, lengths -> the cache, in which old positions are overwritten
  CachedAttention,  // q of one token each, keys' cache, values' cache, lengths -> as Attention
  LastToken,        // x, lengths -> each prompt's last row
  RowBest,          // logits -> each row's best token
  Sample,   // each shard's best tokens, lengths -> sampled tokens, with the best of those added
  Latest,   // sampled tokens, lengths, [prompts] -> the last token, after prompts less their first
  Advance,  // -> lengths with one more token, its position
  // Kernels that all devices compile from backend/portable/.
  Product,             // a, [b, [c]] -> their einsum
  InverseRoot,         // sums of squares -> 1 / RMS, and twice its derivative by the sum
  Edges,               // x -> the first or last tokens of each of its pieces
  Convolution,         // x, weight, [bias], [edges] -> y
  ConvolutionWeights,  // x, d y, [edges] -> a few terms of d weight
  Pool,                // values, gates, bias, [edges of both] -> entries, log-sum-exps
  PoolBackward,  // values, gates, bias, entries, log-sum-exps, d entries, [edges of those three] ->
                 // d values, d gates
  PoolBias,      // d gates -> d bias
  Recurrence,    // see RecurrenceInput, [lengths] -> y, workspace, [state]
  RecurrenceBackward,  // the same, d y -> terms of d q, d k, d v, d step, d log rate and d beta or
                       // skip; workspace
  Indexer,             // q, keys, [weights], [lengths] -> choices, workspaces
  SparseAttention,     // q, see SparseInputs -> out, log-sum-exp, workspaces
  SparseAttentionBackward,  // the same, out, log-sum-exp, d out -> d q, terms of d sinks,
                            // workspaces, and the gradients of recent keys, keys and values
  StreamWeights,            // streams, their projection, base, scale -> weights, workspace
  StreamWeightsBackward,    // the same, d weights -> d streams, d projection, terms of d base and d
                            // scale, workspace
  MixStreams,  // streams, weights, [branch] -> the branch's input, or with it the new streams
  MixStreamsBackward,         // d y, streams, weights, [branch] -> their gradients
  AttentionResidual,          // norm's weight, projection, sources -> their average, workspace
  AttentionResidualBackward,  // the same, d y -> terms of the two vectors' gradients, workspace, d
                              // sources
  CloseExperts,  // logits, tokens, table -> the logits of each token's own experts, and a fill
  ScaleChoices,  // experts, scales -> each choice's weight times its expert's scale
  ScaleChoicesBackward,  // logits, experts, scales, d scaled weights -> d logits, terms of d
                         // scales, workspace
  TakePositions,         // x -> some positions of its sequence, and past the end zeros or no labels
  PutPositions,          // such positions -> x, to which they are added
  Elementwise,      // up to three tensors, [d y] -> a function of them, or its derivative times d y
  Rowwise,          // x -> its softmax, or x normalised
  RowwiseBackward,  // the softmax or x, d y -> d x
  Unfold,           // x -> its windows, or a slice of it
  Fold,             // windows -> at each position, the sum of the taps that read it
  Concat,           // pieces -> one after the other
  TableRotary,      // x, cosines, sines -> y
  MuonMomentum,     // squared gradient norm -> gradient (cleared), momentum, Nesterov's direction
  MuonNormalise,    // matrices -> scale · each over its Frobenius norm, workspace
  MuonUpdate,       // orthogonalised direction -> master, [weight]
  // A user-defined kernel, which the executor runs on the host.
  Custom,  // inputs -> output; or inputs, d output -> d inputs
  // Kernels that model other frameworks. They are priced but never run.
  Softmax,         // scores -> weights, [and those with dropout, and its mask]; or their gradients
  PagedAttention,  // as CachedAttention, in one kernel that reads the cache once
  Stall,           // -> nothing: the device waits for the host
};

/// The line of a time breakdown that a kernel counts towards.
enum class KernelCategory : std::uint8_t {
  Matmul,
  Attention,
  TiledAttention,
  Recurrence,
  Indexer,
  Softmax,
  Custom,
  Host,
  Routing,
  Loss,
  Optimizer,
  Sampling,
  Copies,
  Elementwise
};
constexpr auto enum_names(KernelCategory) {
  return name_list("matmul", "attention", "tiled attention", "recurrence", "indexer", "softmax",
                   "custom operators", "waiting for the host", "routing", "loss", "optimizer",
                   "picking tokens", "copies", "elementwise");
}

/// Which of a target's fitted coefficients scales a kernel's time. With `Hardware`, none does.
enum class FrameworkRate : std::uint8_t {
  Gemm,
  Attention,
  DecodeAttention,
  Softmax,
  Routing,
  Loss,
  Optimizer,
  Dropout,
  Copies,
  Elementwise,
  Stall,
  Hardware
};

struct KernelInfo {
  std::string_view name;  // in stats and cluster files
  KernelCategory category;
  FrameworkRate rate;
  const KernelWork* work;  // its FLOPs and its memory traffic
};

constexpr KernelInfo table_row(KernelKind kind) {
  using As = KernelCategory;
  using Rate = FrameworkRate;
  switch (kind) {
    case KernelKind::Matmul: return {"matmul", As::Matmul, Rate::Gemm, &kGemmWork};
    case KernelKind::Attention:
      return {"attention", As::Attention, Rate::Attention, &kAttentionWork};
    case KernelKind::AttentionBackward:
      return {"attention_backward", As::Attention, Rate::Attention, &kAttentionBackwardWork};
    case KernelKind::Norm: return {"norm", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::NormBackward:
      return {"norm_backward", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Activation:
      return {"activation", As::Elementwise, Rate::Elementwise, &kActivationWork};
    case KernelKind::ActivationBackward:
      return {"activation_backward", As::Elementwise, Rate::Elementwise, &kActivationWork};
    case KernelKind::Rotary: return {"rotary", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Embedding:
      return {"embedding", As::Elementwise, Rate::Elementwise, &kLookupWork};
    case KernelKind::EmbeddingBackward:
      return {"embedding_backward", As::Elementwise, Rate::Elementwise, &kLookupBackwardWork};
    case KernelKind::Add: return {"add", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Sum: return {"sum", As::Elementwise, Rate::Dropout, &kStreamingWork};
    case KernelKind::Permute: return {"permute", As::Copies, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Copy: return {"copy", As::Copies, Rate::Copies, &kPartialReadWork};
    case KernelKind::Pack: return {"pack", As::Copies, Rate::Hardware, &kStreamingWork};
    case KernelKind::Unpack: return {"unpack", As::Copies, Rate::Hardware, &kStreamingWork};
    case KernelKind::Zero: return {"zero", As::Copies, Rate::Copies, &kStreamingWork};
    case KernelKind::Dropout: return {"dropout", As::Elementwise, Rate::Dropout, &kStreamingWork};
    case KernelKind::RowMax: return {"row_max", As::Loss, Rate::Loss, &kStreamingWork};
    case KernelKind::RowSums: return {"row_sums", As::Loss, Rate::Loss, &kStreamingWork};
    case KernelKind::CrossEntropy:
      return {"cross_entropy", As::Loss, Rate::Elementwise, &kStreamingWork};
    case KernelKind::CrossEntropyBackward:
      return {"cross_entropy_backward", As::Loss, Rate::Loss, &kStreamingWork};
    case KernelKind::SquareSum:
      return {"square_sum", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::Scale: return {"scale", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::AdamW: return {"adamw", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::TiledAttention:
      return {"tiled_attention", As::TiledAttention, Rate::Attention, &kTiledAttentionWork};
    case KernelKind::TiledAttentionBackward:
      return {"tiled_attention_backward", As::TiledAttention, Rate::Attention,
              &kTiledAttentionBackwardWork};
    case KernelKind::MergeAttention:
      return {"merge_attention", As::Elementwise, Rate::Hardware, &kStreamingWork};
    case KernelKind::Route: return {"route", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::RouteBackward:
      return {"route_backward", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::Dispatch: return {"dispatch", As::Routing, Rate::Routing, &kDispatchWork};
    case KernelKind::Combine: return {"combine", As::Routing, Rate::Routing, &kCombineWork};
    case KernelKind::ExpertMatmul: return {"expert_matmul", As::Matmul, Rate::Gemm, &kGemmWork};
    case KernelKind::ExpertSum:
      return {"expert_sum", As::Elementwise, Rate::Dropout, &kStreamingWork};
    case KernelKind::CountChoices:
      return {"count_choices", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::Balance: return {"balance", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::Sgd: return {"sgd", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::AttentionSink:
      return {"sink", As::Attention, Rate::Elementwise, &kStreamingWork};
    case KernelKind::AttentionSinkBackward:
      return {"sink_backward", As::Attention, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Join: return {"join", As::Copies, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Slice: return {"slice", As::Copies, Rate::Elementwise, &kPartialReadWork};
    case KernelKind::CacheWrite:
      return {"cache_write", As::Copies, Rate::Elementwise, &kScatterWork};
    case KernelKind::CachedAttention:
      return {"cached_attention", As::Attention, Rate::Elementwise, &kCachedAttentionWork};
    case KernelKind::LastToken: return {"last_token", As::Copies, Rate::Elementwise, &kGatherWork};
    case KernelKind::RowBest: return {"row_best", As::Sampling, Rate::Loss, &kStreamingWork};
    case KernelKind::Sample: return {"pick", As::Sampling, Rate::Elementwise, &kScatterWork};
    case KernelKind::Latest: return {"latest", As::Sampling, Rate::Elementwise, &kGatherWork};
    case KernelKind::Advance: return {"advance", As::Sampling, Rate::Elementwise, &kGatherWork};
    case KernelKind::Product:
      return {"product", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::InverseRoot:
      return {"inverse_root", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Edges: return {"edges", As::Copies, Rate::Hardware, &kPartialReadWork};
    case KernelKind::Convolution:
      return {"convolution", As::Elementwise, Rate::Elementwise, &kNeighbourWork};
    case KernelKind::ConvolutionWeights:
      return {"convolution_weights", As::Elementwise, Rate::Elementwise, &kNeighbourWork};
    case KernelKind::Pool: return {"pool", As::Elementwise, Rate::Elementwise, &kNeighbourWork};
    case KernelKind::PoolBackward:
      return {"pool_backward", As::Elementwise, Rate::Elementwise, &kNeighbourWork};
    case KernelKind::PoolBias:
      return {"pool_bias", As::Elementwise, Rate::Elementwise, &kNeighbourWork};
    case KernelKind::Recurrence:
      return {"recurrence", As::Recurrence, Rate::Hardware, &kRecurrenceWork};
    case KernelKind::RecurrenceBackward:
      return {"recurrence_backward", As::Recurrence, Rate::Hardware, &kRecurrenceBackwardWork};
    case KernelKind::Indexer: return {"indexer", As::Indexer, Rate::Attention, &kIndexerWork};
    case KernelKind::SparseAttention:
      return {"sparse_attention", As::Attention, Rate::Attention, &kSparseWork};
    case KernelKind::SparseAttentionBackward:
      return {"sparse_attention_backward", As::Attention, Rate::Attention, &kSparseBackwardWork};
    case KernelKind::StreamWeights:
      return {"stream_weights", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::StreamWeightsBackward:
      return {"stream_weights_backward", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::MixStreams:
      return {"mix_streams", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::MixStreamsBackward:
      return {"mix_streams_backward", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::AttentionResidual:
      return {"attention_residual", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::AttentionResidualBackward:
      return {"attention_residual_backward", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::CloseExperts:
      return {"close_experts", As::Routing, Rate::Routing, &kPartialReadWork};
    case KernelKind::ScaleChoices:
      return {"scale_choices", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::ScaleChoicesBackward:
      return {"scale_choices_backward", As::Routing, Rate::Routing, &kStreamingWork};
    case KernelKind::TakePositions: return {"take_positions", As::Loss, Rate::Copies, &kGatherWork};
    case KernelKind::PutPositions: return {"put_positions", As::Loss, Rate::Copies, &kScatterWork};
    case KernelKind::Elementwise:
      return {"elementwise", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Rowwise:
      return {"rowwise", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::RowwiseBackward:
      return {"rowwise_backward", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::Unfold: return {"unfold", As::Copies, Rate::Hardware, &kPartialReadWork};
    case KernelKind::Fold: return {"fold", As::Copies, Rate::Hardware, &kStreamingWork};
    case KernelKind::Concat: return {"concat", As::Copies, Rate::Hardware, &kStreamingWork};
    case KernelKind::TableRotary:
      return {"table_rotary", As::Elementwise, Rate::Elementwise, &kStreamingWork};
    case KernelKind::MuonMomentum:
      return {"muon_momentum", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::MuonNormalise:
      return {"muon_normalise", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::MuonUpdate:
      return {"muon_update", As::Optimizer, Rate::Optimizer, &kStreamingWork};
    case KernelKind::Custom: return {"custom", As::Custom, Rate::Elementwise, &kCustomWork};
    case KernelKind::Softmax: return {"softmax", As::Softmax, Rate::Softmax, &kStreamingWork};
    case KernelKind::PagedAttention:
      return {"paged_attention", As::Attention, Rate::DecodeAttention, &kPagedAttentionWork};
    case KernelKind::Stall: return {"stall", As::Host, Rate::Stall, &kStallWork};
  }
  return {};
}

constexpr bool is_matmul(KernelKind kind) {
  return kind == KernelKind::Matmul || kind == KernelKind::ExpertMatmul;
}

constexpr bool is_portable(KernelKind kind) {
  return kind >= KernelKind::Product && kind <= KernelKind::MuonUpdate;
}
constexpr bool is_recurrence(KernelKind kind) {
  return kind == KernelKind::Recurrence || kind == KernelKind::RecurrenceBackward;
}
/// Whether the kernel has SparseSizes.
constexpr bool is_sparse(KernelKind kind) {
  return kind >= KernelKind::Indexer && kind <= KernelKind::SparseAttentionBackward;
}

constexpr bool reads_cache(KernelKind kind) {
  return kind == KernelKind::CachedAttention || kind == KernelKind::PagedAttention;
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

}  // namespace tp_plan
