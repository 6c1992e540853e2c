#include "planner/paged_cache.hpp"

#include <algorithm>
#include <compare>
#include <map>

#include "core/arithmetic.hpp"
#include "planner/kv_cache.hpp"

// vLLM has one pool of equal blocks for all layers. Layers that keep the same tokens form groups,
// and a block holds one page for each layer of one group. So a sequence takes whole blocks for
// every group, each as large as the widest group needs.

namespace tp_plan {
namespace {

constexpr std::int64_t kPageTokens = 64;
constexpr std::int64_t kLatentPageTokens = 128;  // beside recurrent layers
constexpr std::int64_t kPooledPageTokens = 256;
constexpr std::int64_t kPooledPageAlignment = 576;
constexpr std::int64_t kScaleBytes = 4;
constexpr std::int64_t kLatentScaleSpan = 128;
/// An fp8 entry of compressed attention keeps 64 turned features in 16 bits, and has 8 bytes of
/// scales.
constexpr std::int64_t kEntryExtraBytes = 64 + 8;

enum class Keeps : std::uint8_t { Everything, Window, Chunk, State };

/// Layers of one kind can share a group.
struct CacheKind {
  Keeps keeps{};
  std::int64_t tokens = 0;  // of the window or the chunk
  std::int64_t page_tokens = kPageTokens;

  friend auto operator<=>(const CacheKind&, const CacheKind&) = default;
};

/// The bytes of one layer's page of each kind. For a fixed state, a page is all of it.
using Pages = std::map<CacheKind, std::int64_t>;

/// One tensor of an operator's state, for one sequence on the fullest rank.
struct KeptState {
  std::int64_t bytes = 0;
  std::int64_t entries = 0;

  [[nodiscard]] std::int64_t entry_bytes() const { return ceil_div(bytes, entries); }
};

std::vector<KeptState> kept_by(const Plan& plan, int index) {
  const Operator& op = plan.graph.ops[index];
  std::vector<KeptState> all;
  if (reads_earlier_cache(plan.graph, op)) return all;
  for (const TensorLayout& layout : cache_layouts(plan, op, plan.strategies[index]))
    all.push_back({largest_shard_bytes(layout, plan.layout.mesh()) / cache_slots(plan),
                   layout.shape[layout.shape.size() - 2]});
  return all;
}

/// Outside the B200's family, sparse latent attention in fp8 scales its latent in spans, and keeps
/// the shared key in 16 bits.
std::int64_t latent_extra_bytes(const Plan& plan, const Operator& op) {
  const DeviceSpec& device = plan.cluster.device;
  if (op.kind != OpKind::LatentAttention || !op.is_sparse() || device.is_amd() ||
      device.architecture == Architecture::Blackwell ||
      inference_of(plan.workload).kv_dtype != DType::Fp8)
    return 0;
  return (plan.graph.input_shape(op, kLatent).back() / kLatentScaleSpan * kScaleBytes) +
         plan.graph.input_shape(op, kSharedKey).back();
}

std::int64_t index_key_bytes(const Operator& op, KeptState keys) {
  return keys.entry_bytes() + (op.as<IndexerOptions>().weighs_heads ? kScaleBytes : 0);
}

CacheKind kind_of(const ScoreRules& scores) {
  if (scores.window > 0) return {Keeps::Window, scores.window};
  return scores.chunk > 0 ? CacheKind{Keeps::Chunk, scores.chunk} : CacheKind{};
}

Pages plain_pages(const Plan& plan, int block) {
  Pages pages;
  for (const int index : plan.graph.blocks[block].ops) {
    const Operator& op = plan.graph.ops[index];
    for (const KeptState kept : kept_by(plan, index)) {
      if (op.attends()) {
        pages[kind_of(op.as<AttentionAttributes>().scores)] +=
            kPageTokens * (kept.entry_bytes() + latent_extra_bytes(plan, op));
      } else if (op.kind == OpKind::Indexer) {
        pages[{}] += kPageTokens * index_key_bytes(op, kept);
      } else {
        // A convolution does not keep its newest input.
        pages[{Keeps::State}] += kept.bytes - (op.recurs() ? 0 : kept.entry_bytes());
      }
    }
  }
  return pages;
}

/// A layer of compressed attention has up to three kinds: its window, its entries, and the tokens
/// that are still to be pooled, whose values and gates are in fp32.
Pages pooled_pages(const Plan& plan, int block) {
  Pages pages;
  const auto add = [&](CacheKind kind, std::int64_t ratio, std::int64_t entry_bytes) {
    pages[kind] += round_up(kind.page_tokens / ratio * entry_bytes, kPooledPageAlignment);
  };
  const CacheKind entries{.page_tokens = kPooledPageTokens};
  for (const int index : plan.graph.blocks[block].ops) {
    const Operator& op = plan.graph.ops[index];
    const std::vector<KeptState> kept = kept_by(plan, index);
    if (op.kind == OpKind::CompressedAttention) {
      const auto& attention = op.as<AttentionAttributes>();
      const std::int64_t entry_bytes = kept[0].entry_bytes() + kEntryExtraBytes;
      add(kind_of(attention.scores), 1, entry_bytes);
      if (length(kept) > 1) add(entries, attention.selection.value().ratio, entry_bytes);
    } else if (op.kind == OpKind::Indexer) {
      add(entries, op.as<IndexerOptions>().selection.ratio, index_key_bytes(op, kept[0]));
    } else if (op.kind == OpKind::Pool) {
      const Shape bias = plan.graph.input_shape(op, 2);
      const std::int64_t features = element_count(bias) / bias[0];
      const bool overlaps = features > bias.back();
      add({Keeps::Window, element_count(bias) / bias.back(), overlaps ? 4 : 8}, 1,
          2 * features * bytes_per_element(DType::Fp32));
    }
  }
  return pages;
}

/// The layers of one kind, in the model and on one stage.
struct CacheBucket {
  std::int64_t layers = 0;
  std::int64_t bytes = 0;  // of a page of each layer
  std::int64_t stage_layers = 0;
  std::int64_t stage_bytes = 0;
};
using CacheBuckets = std::map<CacheKind, CacheBucket>;

CacheBuckets buckets_of(const Plan& plan, const std::vector<Segment>& segments) {
  const bool pools = pools_tokens(plan.graph);
  CacheBuckets buckets;
  for (const int block : plan.graph.blocks_in_order()) {
    int here = 0;
    for (const Segment& segment : segments)
      here += segment.run.block == block ? segment.run.count : 0;
    const int layers = plan.graph.layer_count(block);
    for (const auto& [kind, bytes] : pools ? pooled_pages(plan, block) : plain_pages(plan, block)) {
      CacheBucket& bucket = buckets[kind];
      bucket = {bucket.layers + layers, bucket.bytes + (layers * bytes), bucket.stage_layers + here,
                bucket.stage_bytes + (here * bytes)};
    }
  }
  return buckets;
}

/// `blocks` groups of one kind. A window seldom starts where a page does.
CacheGroup group_of(CacheKind kind, std::int64_t page_tokens, std::int64_t blocks) {
  switch (kind.keeps) {
    case Keeps::Everything: return {page_tokens, blocks, 0};
    case Keeps::Window: return {page_tokens, blocks, ceil_div(kind.tokens - 1, page_tokens) + 1};
    case Keeps::Chunk: return {page_tokens, blocks, ceil_div(kind.tokens, page_tokens)};
    case Keeps::State: break;
  }
  return {kStateTokens, blocks, 1};
}

/// All pages have one size, and all groups one number of layers: that of the rarest kind, or of the
/// commonest if they are close. For example, 10 global and 52 local layers make 1 and 6 groups.
BlockPool uniform_blocks(const Plan& plan, const CacheBuckets& buckets) {
  std::int64_t fewest = kMaxLayers;
  std::int64_t most = 0;
  std::int64_t page = 0;
  std::int64_t state = 0;
  for (const auto& [kind, bucket] : buckets) {
    fewest = std::min(fewest, bucket.layers);
    most = std::max(most, bucket.layers);
    std::int64_t& largest = kind.keeps == Keeps::State ? state : page;
    largest = std::max(largest, bucket.bytes / bucket.layers);
  }
  const std::int64_t group = 2 * most < 3 * fewest ? most : fewest;
  // Attention's pages grow until a state fits in one.
  const bool is_latent =
      std::ranges::count(plan.graph.ops, OpKind::LatentAttention, &Operator::kind) > 0;
  if (state > 0) page = round_up(state, page * (is_latent ? kLatentPageTokens / kPageTokens : 1));
  BlockPool pool{.groups = {}};
  for (const auto& [kind, bucket] : buckets) {
    const std::int64_t groups = ceil_div(bucket.layers, group);
    // A smaller page takes more tokens if that fills it exactly, and is otherwise padded.
    const std::int64_t own = bucket.bytes / bucket.layers;
    const std::int64_t tokens = kPageTokens * (page % own == 0 ? page / own : 1);
    pool.groups.push_back(group_of(kind, tokens, groups));
    pool.block_bytes = std::max(pool.block_bytes, ceil_div(bucket.stage_layers, groups) * page);
  }
  return pool;
}

/// Pages keep their own sizes. The windows, which every layer has, form groups of about as many
/// layers as pool alike, and each other kind is one group.
BlockPool packed_blocks(const CacheBuckets& buckets) {
  std::int64_t group = 1;
  for (const auto& [kind, bucket] : buckets) {
    if (kind.page_tokens < kPageTokens) group = std::max(group, bucket.layers);
  }
  BlockPool pool{.groups = {}};
  for (const auto& [kind, bucket] : buckets) {
    // vLLM widens the groups a little where that saves one, hence the rounding to nearest.
    const std::int64_t groups =
        kind.page_tokens == kPageTokens ? (bucket.layers + (group / 2)) / group : 1;
    pool.groups.push_back(group_of(kind, kind.page_tokens, groups));
    pool.block_bytes =
        std::max(pool.block_bytes, ceil_div(bucket.stage_layers, groups) * bucket.stage_bytes /
                                       std::max<std::int64_t>(1, bucket.stage_layers));
  }
  return pool;
}

/// With one kind, no page is wasted but a sequence's last, which is not counted.
std::int64_t unpaged_bytes(CacheKind kind, const CacheBucket& bucket, std::int64_t seq_len) {
  if (kind.keeps == Keeps::State) return bucket.stage_bytes;
  return bucket.stage_bytes / kind.page_tokens *
         (kind.keeps == Keeps::Everything ? seq_len : std::min(seq_len, kind.tokens));
}

BlockPool grouped_blocks(const Plan& plan, const CacheBuckets& buckets) {
  return pools_tokens(plan.graph) ? packed_blocks(buckets) : uniform_blocks(plan, buckets);
}

}  // namespace

bool pools_tokens(const Graph& graph) {
  return std::ranges::count(graph.ops, OpKind::Pool, &Operator::kind) > 0;
}

bool keeps_states(const Graph& graph) {
  return std::ranges::any_of(graph.ops, [](const Operator& op) {
    return op.recurs() || op.kind == OpKind::ShortConvolution;
  });
}

BlockPool vllm_blocks(const Plan& plan, const std::vector<Segment>& segments,
                      std::int64_t page_tokens) {
  const CacheBuckets buckets = buckets_of(plan, segments);
  if (buckets.empty()) return {};
  if (buckets.size() > 1) return grouped_blocks(plan, buckets);
  const auto& [kind, bucket] = *buckets.begin();
  return {.groups = {group_of(kind, page_tokens, 1)},
          .block_bytes = kind.keeps == Keeps::State
                             ? bucket.stage_bytes
                             : bucket.stage_bytes / kind.page_tokens * page_tokens};
}

CacheSizes cache_sizes(const Plan& plan, const std::vector<Segment>& segments) {
  CacheSizes sizes;
  for (const auto& [kind, bucket] : buckets_of(plan, segments)) {
    if (kind.keeps == Keeps::State) {
      sizes.state_bytes += bucket.stage_bytes;
    } else {
      (kind.keeps == Keeps::Everything ? sizes.full_token_bytes : sizes.local_token_bytes) +=
          bucket.stage_bytes / kind.page_tokens;
    }
  }
  return sizes;
}

std::int64_t cache_padding_bytes(const Plan& plan, const std::vector<Segment>& segments) {
  const CacheBuckets buckets = buckets_of(plan, segments);
  if (buckets.empty()) return 0;
  std::int64_t bytes = 0;
  if (buckets.size() == 1) {
    bytes = unpaged_bytes(buckets.begin()->first, buckets.begin()->second, plan.workload.seq_len);
  } else {
    const BlockPool pool = grouped_blocks(plan, buckets);
    bytes = pool.blocks_for(plan.workload.seq_len) * pool.block_bytes;
  }
  for (const Segment& segment : segments)
    bytes -= segment.run.count * cache_bytes(plan, segment.run.block);
  return std::max<std::int64_t>(0, bytes);
}

}  // namespace tp_plan
