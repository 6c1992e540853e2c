#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/names.hpp"
#include "core/sharding.hpp"
#include "program/cache_options.hpp"
#include "program/kernel_kind.hpp"
#include "program/routing_options.hpp"
#include "program/sequence_kernels.hpp"
#include "program/tensor_kernels.hpp"

namespace tp_plan {

enum class Nonlinearity : std::uint8_t {
  Relu,
  Gelu,
  GeluTanh,
  Silu,
  Tanh,
  Sigmoid,
  SquaredRelu,
  QuickGelu,
  // The functions from here on use ActivationOptions::limit.
  SoftCap,
  Clip,
  ClippedSwiglu,  // quick_gelu(min(x, limit)) * (1 + the second input clipped to the limit)
  ClampedSwiglu,  // silu(min(x, limit)) * the second input clipped to the limit
  CappedSwiglu,   // min(silu(x), limit) * the same
  Situ,           // soft_cap(x) * sigmoid(x) * the second input, soft-capped at `up_limit`
};
constexpr auto enum_names(Nonlinearity) {
  return name_list("relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "squared_relu",
                   "quick_gelu", "soft_cap", "clip", "clipped_swiglu", "clamped_swiglu",
                   "capped_swiglu", "situ");
}

struct ActivationOptions {
  Nonlinearity function{};
  float limit = 0;
  float up_limit = 0;
};

/// Operands are [batch, m, k] · [batch, k, n] -> [batch, m, n], each letter a run of dimensions.
struct MatmulOptions {
  int batch_dims = 0;
  int m_dims = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  double scale = 1;                  // applies to a·b, but not to the bias
  std::optional<DType> quantised{};  // the quantised compute type; the backends run only fp8
  /// Other frameworks fuse GEMMs that read the same input, such as Q, K and V. This GEMM then makes
  /// up `joint_share` of the fused GEMM's side `joint_side`: m (0), n (1) or k (2).
  float joint_share = 1;
  int joint_side = 1;
  int gradient_input = -1;  // the one of a and b that is a gradient, which fp8 gives a wider range
  bool has_addend = false;  // an input of the result's shape is added to it
};

/// A mask that depends only on the seed, the step, the layer, `salt` and the global index.
struct DropoutOptions {
  double probability = 0;
  int salt = 0;
  int batch_dim = -1;
  int seq_dim = -1;
  int zigzag_ranks = 1;
};

/// Which part of the whole attention a kernel computes under context parallelism.
struct AttentionPart {
  RankStride ring{};
  int turn = 0;  // the keys come from this many places back in the ring
  /// With the all-to-all exchange instead of a ring: the dimension of heads that `exchanging` ranks
  /// have split further, within each tp shard.
  int exchanged_dim = -1;
  int exchanging = 1;
};

/// What a model does to its attention scores besides the causal mask. Zero turns each off.
struct ScoreRules {
  std::int64_t window = 0;  // keys that a query sees, its own included
  std::int64_t chunk = 0;   // a query sees only the keys of its own stretch of this length
  float soft_cap = 0;
  float alibi = 0;  // multiplies the heads' slopes
  // If the span is set, the scores of a query grow by the factor 1 + `temperature` * log(1 + n),
  // where n counts the whole spans up to its position plus `temperature_offset`.
  std::int64_t temperature_span = 0;
  float temperature = 0;
  std::int16_t temperature_offset = 1;
  bool by_layer = false;  // the scores of the nth layer are divided by n

  [[nodiscard]] constexpr std::int64_t first_key(std::int64_t query) const {
    const std::int64_t in_window = window > 0 && query >= window ? query + 1 - window : 0;
    const std::int64_t in_chunk = chunk > 0 ? query - (query % chunk) : 0;
    return in_window > in_chunk ? in_window : in_chunk;
  }
  [[nodiscard]] constexpr bool changes_scores() const {
    return soft_cap > 0 || alibi > 0 || temperature_span > 0 || by_layer;
  }
  /// The keys that a query far into a sequence sees, on average; 0 for all.
  [[nodiscard]] constexpr std::int64_t reach() const {
    return window > 0 ? window : (chunk + 1) / 2;
  }
  /// These rules, less those that have no effect on sequences of this length.
  [[nodiscard]] ScoreRules within(std::int64_t length) const;
};

/// Queries are [tokens, kv heads, (group,) head size]; tokens are batch and sequence in any order.
struct AttentionOptions {
  int seq_dim = 0;
  bool causal = true;
  double scale = 1;
  DropoutOptions dropout;
  AttentionPart part{};
  ScoreRules rules{};
  std::int64_t value_size = 0;     // 0 means the same as the head size
  std::int64_t expected_keys = 0;  // cached keys in the average decode step, which prices use
  std::int64_t key_len = 0;        // 0 means the same as the queries'

  /// The keys that a query sees, on average; 0 if nothing but a causal mask limits them.
  [[nodiscard]] std::int64_t reach() const { return key_len > 0 ? key_len : rules.reach(); }
};

/// Query rows that a CPU holds scores for at a time, which keeps its memory linear.
constexpr std::int64_t kAttentionTile = 64;

struct NormOptions {
  bool centred = true;  // layer norm, rather than RMS norm
  double epsilon = 0;
  float weight_offset = 0;  // is added to each weight
};

struct RotaryOptions {
  int seq_dim = 0;
  std::vector<float> frequencies;  // one for each rotated pair; negated to rotate back
  /// The first rotated feature; those outside the pairs pass unchanged.
  std::int64_t first_feature = 0;
  bool interleaved = false;  // a pair is two neighbours, and not one feature from each half
  float amplitude = 1;
  std::int32_t offset = 0;  // is added to each position

  friend bool operator==(const RotaryOptions&, const RotaryOptions&) = default;
};

/// An einsum of up to three inputs. Each map gives the factor behind each dimension of an operand,
/// and the factors that the output lacks are summed.
struct ProductOptions {
  std::vector<DimensionMap> inputs;
  DimensionMap output;
  float scale = 1;
};

struct InverseRootOptions {
  double epsilon = 0;
  std::int64_t terms = 1;  // of each sum
};

/// The weights of hyper-connections. `floor` keeps each above zero.
struct StreamOptions {
  float epsilon = 0;
  float floor = 0;
  int rounds = 1;  // of Sinkhorn's normalisation

  /// The fp32 values that one token's kernel needs: a gradient for each weight, a matrix, and the
  /// sums of each normalisation.
  [[nodiscard]] constexpr std::int64_t workspace(std::int64_t streams) const {
    return streams * ((2 * streams) + 2 + (std::int64_t{2} * rounds));
  }
};

/// Attention over depth reads up to so many sources, and keeps so many fp32 values for each.
constexpr int kMostResidualSources = 12;
constexpr std::int64_t kResidualStatistics = 3;

struct FillOptions {
  float value = 0;
};

/// Chunk i holds what this rank's box has in common with member i's box under `other`.
struct PackOptions {
  Group group;
  Sharding other;
};

struct EmbeddingOptions {
  std::int64_t padding_id = -1;  // this row gets no gradient
  std::int64_t offset = 0;       // is added to each id
  float scale = 1;
};

struct SliceOptions {
  std::int64_t first_feature = 0;
};

/// A chunk has `count` positions of each cp rank's tokens, from that rank's position `first` on.
struct PositionOptions {
  int seq_dim = 0;
  std::int64_t first = 0;
  std::int64_t count = 1;
};

struct ScaleOptions {
  double scale = 1;
};

/// What the device waits for the host to do. The order matches that of the stall coefficients, from
/// Coefficient::StepStall on.
enum class StallCause : std::uint8_t {
  TrainingStep,
  Task,
  Routing,
  Prompts,
  Token,
  Sequence,
  List
};

struct StallOptions {
  StallCause cause{};
  std::int64_t count = 1;
};

struct CustomOptions {
  std::string kernel;  // as it is registered
  double flops = 0;    // on the rank with the largest shards
  bool backward = false;
};

using KernelOptions =
    std::variant<std::monostate, MatmulOptions, AttentionOptions, NormOptions, ActivationOptions,
                 RotaryOptions, DimensionMap, PackOptions, DropoutOptions, EmbeddingOptions,
                 ScaleOptions, RouteOptions, SliceOptions, CacheOptions, ExpectedRows, StallOptions,
                 CustomOptions, ProductOptions, InverseRootOptions, StreamOptions, FillOptions,
                 NeighbourOptions, RecurrenceOptions, IndexerOptions, SparseOptions,
                 PositionOptions, ElementwiseOptions, RowOptions, WindowOptions, ConcatOptions,
                 TableRotaryOptions>;

struct MatmulSize {
  std::int64_t batch, m, n, k;
};
MatmulSize matmul_size(const Shape& a, const Shape& result, const MatmulOptions& options);

struct AttentionSize {
  std::int64_t batch, seq, kv_heads, group, head_size;
  std::int64_t value_size = head_size;
  std::int64_t key_len = seq;
};
AttentionSize attention_size(const Shape& query, const AttentionOptions& options);

/// A KV cache has the shape [slots, (KV heads,) capacity, width]. The values may be the first
/// features of the keys. The result's `seq` is the capacity.
AttentionSize cached_attention_size(const Shape& query, const Shape& keys,
                                    const AttentionOptions& options);

}  // namespace tp_plan
