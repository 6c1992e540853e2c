#pragma once

#include <cstdint>

#include "program/kernel.hpp"

// How a GPU computes attention. Lowering sizes workspaces from this, the cost model prices it, and
// the backend follows it.

namespace tp_plan {

enum class AttentionMethod : std::uint8_t {
  Fused,  // one kernel, wherever `can_fuse` holds
  Tiled,  // GEMMs and a softmax for one tile of queries at a time, with scores in memory
};
constexpr auto enum_names(AttentionMethod) { return name_list("fused", "tiled"); }

/// The widest head that cuDNN takes on any GPU.
constexpr int kWidestFusedHead = 256;

/// Whether cuDNN can run this attention as one kernel, on a GPU where it takes heads up to
/// `widest_head`. Dropout rules it out, because cuDNN's masks would depend on the plan.
bool can_fuse(const AttentionSize& size, DType dtype, const AttentionOptions& options,
              int widest_head = kWidestFusedHead);

/// The workspace of fused attention. cuDNN's backward pass sums dQ in fp32, and keeps dK and dV for
/// each query head of a group.
std::int64_t fused_workspace_bytes(const AttentionSize& size, bool backward);

/// The number of queries in a tile. Even a short sequence gets four tiles, so that most of the keys
/// hidden by the causal mask can be skipped.
std::int64_t tile_queries(std::int64_t seq);

/// The workspace of tiled attention. Operands are copied to [batch, KV heads, seq, group, head
/// size], so that one batched GEMM covers a tile of all heads.
struct TiledWorkspace {
  struct Part {
    std::int64_t offset = 0;
    std::int64_t bytes = 0;
  };
  TiledWorkspace(const AttentionSize& size, DType dtype, bool backward);

  Part query, key, value, out;
  Part scores;   // fp32
  Part weights;  // the softmax of the scores
  // Backward only.
  Part out_gradient, query_gradient;
  Part key_gradient, value_gradient;  // fp32, as they are sums over tiles
  Part weight_gradients;              // fp32
  Part score_gradients;
  std::int64_t bytes = 0;
};

/// How attention to a KV cache is split over the keys. A team is up to `kHeads` query heads that
/// share a KV head, and one block takes one split for one team.
struct CacheSplits {
  static constexpr int kHeads = 16;
  static constexpr int kPanel = 64;  // the keys, and their features, that a block reads at a time
  static constexpr int kMostKeys = 256;

  /// For caches that hold at most so many keys.
  CacheSplits(const AttentionSize& size, std::int64_t keys);

  [[nodiscard]] std::int64_t blocks() const { return teams * count; }
  /// The fp32 values that hold each split's result and log-sum-exp, for any keys up to the capacity
  /// and any smaller shard.
  static std::int64_t workspace(const AttentionSize& size);

  std::int64_t teams;
  std::int64_t keys_each = kPanel;
  std::int64_t count;
};

/// Rows of scores are padded to this, so that each is aligned for tensor cores.
constexpr std::int64_t kScoreRowMultiple = 8;

/// The keys that a query sees, on average. `reach` is that of AttentionOptions.
double visible_keys(std::int64_t seq, bool causal, std::int64_t reach);
/// The keys that tiled attention multiplies a query with, on average. This includes the masked keys
/// that share a tile with visible ones.
double tiled_keys(std::int64_t seq, bool causal, std::int64_t reach);
std::int64_t tiled_launches(std::int64_t seq, bool backward);
/// The memory traffic of tiled attention, beyond reading and writing its operands once.
double tiled_traffic_bytes(const AttentionSize& size, DType dtype, const AttentionOptions& options,
                           bool backward);

}  // namespace tp_plan
