#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "models/ops/rotation.hpp"
#include "program/kernel.hpp"

// The operators of a graph. Each line gives one's name in the code and in graph files, and its
// family. It also declares two objects, without which the program does not link: for `Add`, these
// are `kAddOperator` in models/ops/ and `kAddLowering` in planner/lowering/ops/.
// NOLINTBEGIN(cppcoreguidelines-macro-usage,bugprone-macro-parentheses)
#define TP_PLAN_OPERATORS(OPERATOR)                                \
  OPERATOR(Linear, "linear", Other)                                \
  OPERATOR(Matmul, "matmul", Other)                                \
  OPERATOR(Add, "add", Other)                                      \
  OPERATOR(Attention, "attention", Attention)                      \
  OPERATOR(Embedding, "embedding", Other)                          \
  OPERATOR(LayerNorm, "layer_norm", Norm)                          \
  OPERATOR(RmsNorm, "rms_norm", Norm)                              \
  OPERATOR(Rotary, "rotary", Other)                                \
  OPERATOR(Activation, "activation", Other)                        \
  OPERATOR(CrossEntropy, "cross_entropy", Loss)                    \
  OPERATOR(MeanSquare, "mean_square", Loss)                        \
  OPERATOR(Experts, "experts", Other)                              \
  OPERATOR(LatentAttention, "latent_attention", Attention)         \
  OPERATOR(Custom, "custom", Other)                                \
  OPERATOR(Share, "share", Other)                                  \
  OPERATOR(Multiply, "multiply", Other)                            \
  OPERATOR(GroupNorm, "group_norm", Norm)                          \
  OPERATOR(ShortConvolution, "short_convolution", Neighbours)      \
  OPERATOR(Recurrence, "recurrence", Recurrence)                   \
  OPERATOR(Pool, "pool", Neighbours)                               \
  OPERATOR(Indexer, "indexer", Indexer)                            \
  OPERATOR(SparseAttention, "sparse_attention", Attention)         \
  OPERATOR(CompressedAttention, "compressed_attention", Attention) \
  OPERATOR(StreamWeights, "stream_weights", Other)                 \
  OPERATOR(ReadStreams, "read_streams", Other)                     \
  OPERATOR(WriteStreams, "write_streams", Other)                   \
  OPERATOR(AttentionResidual, "attention_residual", Other)         \
  OPERATOR(TokenRouting, "token_routing", Other)                   \
  OPERATOR(Elementwise, "elementwise", Other)                      \
  OPERATOR(Reduce, "reduce", Other)                                \
  OPERATOR(Softmax, "softmax", Other)                              \
  OPERATOR(Normalise, "normalise", Norm)                           \
  OPERATOR(Slice, "slice", Other)                                  \
  OPERATOR(Unfold, "unfold", Other)                                \
  OPERATOR(Fold, "fold", Other)                                    \
  OPERATOR(Concat, "concat", Other)                                \
  OPERATOR(TableRotary, "table_rotary", Other)                     \
  OPERATOR(Mean, "mean", Loss)

namespace tp_plan {

/// The classes of operator that the planner tells apart without knowing each operator.
enum class OpFamily : std::uint8_t {
  // These read other tokens than their own.
  Attention,
  Recurrence,
  Neighbours,  // only a few earlier ones
  Indexer,
  // These do not.
  Norm,
  Loss,
  Other
};

#define TP_PLAN_ENUMERATOR(kind, name, family) kind,
enum class OpKind : std::uint8_t { TP_PLAN_OPERATORS(TP_PLAN_ENUMERATOR) };
#undef TP_PLAN_ENUMERATOR

struct OperatorInfo {
  std::string_view name;
  OpFamily family;
};

constexpr OperatorInfo table_row(OpKind op) {
#define TP_PLAN_ROW(kind, name, family) \
  case OpKind::kind: return {name, OpFamily::family};
  switch (op) { TP_PLAN_OPERATORS(TP_PLAN_ROW) }
#undef TP_PLAN_ROW
  return {};
}
// NOLINTEND(cppcoreguidelines-macro-usage,bugprone-macro-parentheses)

struct GemmAttributes {
  double scale = 1;
};

struct AttentionAttributes {
  bool causal = true;
  std::optional<double> scale{};  // by default, one over the square root of the head size
  ScoreRules scores{};
  std::optional<Selection> selection{};  // set for sparse attention
  bool has_bias = false;
};

enum class ReduceFunction : std::uint8_t { Sum, Mean, Max };
constexpr auto enum_names(ReduceFunction) { return name_list("sum", "mean", "max"); }

struct WindowAttributes {
  WindowOptions options{};
  /// Without a grid there is one axis, whose sizes are those that the dimensions have at the time.
  bool has_grid = false;
};

struct GroupNormAttributes {
  int over = 1;  // the last dimensions, which are normalised together
  double epsilon = 1e-5;
};

struct ConvolutionAttributes {
  bool silu = false;
};

struct LossAttributes {
  double weight = 1;  // other than 1 only for an auxiliary loss
};

struct ExpertsAttributes {
  ActivationOptions activation{};
  RouteOptions routing{};
  /// The routing weights multiply the experts' inputs, rather than their results.
  bool weighs_inputs = false;
  /// The last input is a learned scale of each expert's routing weights, and no bias of the choice.
  bool has_scales = false;
  // Low-rank adapters follow all other inputs. The gate and up matrices have them or lack them
  // together, as they share one A.
  bool adapts_up = false;
  bool adapts_down = false;
  double adapter_scale = 1;
};

struct CustomAttributes {
  std::string kernel;
  double flops = 0;  // forward FLOPs for each combination of indices of the operator's factors
};

/// The attributes of an operator. One that needs no more than its kernel's options holds those
/// directly.
using Attributes =
    std::variant<std::monostate, GemmAttributes, AttentionAttributes, EmbeddingOptions, NormOptions,
                 Rotation, ActivationOptions, ExpertsAttributes, CustomAttributes,
                 GroupNormAttributes, ConvolutionAttributes, LossAttributes, RecurrenceOptions,
                 IndexerOptions, StreamOptions, ScalarCall, ReduceFunction, RowOptions,
                 WindowAttributes, ConcatOptions, TableRotaryOptions>;

/// The inputs of `experts` are x, the router's logits, and then its matrices.
constexpr int kFirstExpertMatrix = 2;
/// The optional fourth input of `attention` is one of these.
constexpr int kSinksInput = 3;
constexpr int kBiasInput = 3;
/// The inputs of `latent_attention`.
enum LatentInput : std::uint8_t {
  kLatentQuery,
  kLatent,
  kSharedKey,
  kKeyMatrix,
  kValueMatrix,
  kLatentChoices
};
/// The inputs of `compressed_attention` after the queries.
enum CompressedInput : std::uint8_t {
  kRecentKeys = 1,
  kCompressedSinks,
  kPooledEntries,
  kCompressedChoices
};

}  // namespace tp_plan
