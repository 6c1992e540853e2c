#include "program/attention.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "program/program.hpp"

namespace tp_plan {
namespace {

/// So many blocks fill any GPU. Further splits would only add to the results that are merged.
constexpr std::int64_t kEnoughBlocks = 1024;

}  // namespace

bool can_fuse(const AttentionSize& size, DType dtype, const AttentionOptions& options,
              int widest_head) {
  const auto suits = [&](std::int64_t width) { return width % 8 == 0 && width <= widest_head; };
  // For heads wider than 128, cuDNN has kernels for latent attention's sizes (192 and 128). Other
  // wide heads have kernels only on Hopper.
  constexpr std::int64_t kUsualHead = 128;
  constexpr std::int64_t kLatentHead = 192;
  const bool has_kernel = std::max(size.head_size, size.value_size) <= kUsualHead ||
                          (size.head_size == kLatentHead && size.value_size == kUsualHead) ||
                          (size.head_size == size.value_size && widest_head == kWidestFusedHead);
  const ScoreRules& rules = options.rules;
  // In ring attention a kernel sees only part of the sequence. Only the tiled kernels know that
  // part's positions, which a sliding window needs.
  const bool plain_mask = rules.chunk == 0 && (rules.window == 0 || options.part.ring.size == 1);
  return dtype != DType::Fp32 && suits(size.head_size) && suits(size.value_size) && has_kernel &&
         std::min(size.seq, size.key_len) > 1 && options.dropout.probability == 0 && plain_mask &&
         !rules.changes_scores();
}

std::int64_t fused_workspace_bytes(const AttentionSize& size, bool backward) {
  constexpr std::int64_t kFixedBytes = 1 << 20;
  const std::int64_t rows = size.batch * size.kv_heads * size.group * size.seq;
  return kFixedBytes + (backward ? rows * (4 + (size.head_size * (size.group > 1 ? 8 : 4))) : 0);
}

std::int64_t tile_queries(std::int64_t seq) {
  constexpr std::int64_t kMostQueries = 256;
  return std::min({seq, kMostQueries, round_up(ceil_div(seq, 4), kScoreRowMultiple)});
}

TiledWorkspace::TiledWorkspace(const AttentionSize& size, DType dtype, bool backward) {
  const auto take = [&](std::int64_t elements, DType type) {
    const Part part{bytes, elements * bytes_per_element(type)};
    bytes += round_up(part.bytes, kBufferAlignment);
    return part;
  };
  const std::int64_t per_key = size.batch * size.kv_heads * size.key_len * size.head_size;
  const std::int64_t queries = size.batch * size.kv_heads * size.group * size.seq;
  const std::int64_t per_query = queries * size.head_size;
  const std::int64_t per_value = size.batch * size.kv_heads * size.key_len * size.value_size;
  const std::int64_t per_out = queries * size.value_size;
  const std::int64_t per_tile = size.batch * size.kv_heads * size.group * tile_queries(size.seq) *
                                round_up(size.key_len, kScoreRowMultiple);
  query = take(per_query, dtype);
  key = take(per_key, dtype);
  value = take(per_value, dtype);
  out = take(per_out, dtype);
  scores = take(per_tile, DType::Fp32);
  weights = take(per_tile, dtype);
  if (!backward) return;
  out_gradient = take(per_out, dtype);
  query_gradient = take(per_query, dtype);
  key_gradient = take(per_key, DType::Fp32);
  value_gradient = take(per_value, DType::Fp32);
  weight_gradients = take(per_tile, DType::Fp32);
  score_gradients = take(per_tile, dtype);
}

CacheSplits::CacheSplits(const AttentionSize& size, std::int64_t keys)
    : teams(size.batch * size.kv_heads * ceil_div(size.group, kHeads)),
      count(ceil_div(keys, keys_each)) {
  while (keys_each < kMostKeys && blocks() > kEnoughBlocks) {
    keys_each *= 2;
    count = ceil_div(keys, keys_each);
  }
}

std::int64_t CacheSplits::workspace(const AttentionSize& size) {
  const std::int64_t heads = size.batch * size.kv_heads * size.group;
  const std::int64_t in_short_splits =
      std::min(heads * ceil_div(size.seq, kPanel),
               kEnoughBlocks * std::min<std::int64_t>(size.group, kHeads));
  return std::max(heads * ceil_div(size.seq, kMostKeys), in_short_splits) * (size.value_size + 1);
}

double visible_keys(std::int64_t seq, bool causal, std::int64_t reach) {
  const auto all = static_cast<double>(seq);
  if (!causal) return reach > 0 ? static_cast<double>(reach) : all;
  const auto most = static_cast<double>(reach > 0 ? std::min(reach, seq) : seq);
  return most - (most * most / all / 2);
}

double tiled_keys(std::int64_t seq, bool causal, std::int64_t reach) {
  const double overhang = causal ? static_cast<double>(tile_queries(seq)) / 2 : 0;
  return visible_keys(seq, causal, reach) + (overhang * (reach > 0 ? 2 : 1));
}

std::int64_t tiled_launches(std::int64_t seq, bool backward) {
  const std::int64_t tiles = ceil_div(seq, tile_queries(seq));
  return backward ? 8 + (6 * tiles) : 4 + (3 * tiles);
}

double tiled_traffic_bytes(const AttentionSize& size, DType dtype, const AttentionOptions& options,
                           bool backward) {
  const auto width = static_cast<double>(bytes_per_element(dtype));
  const auto real = [](std::int64_t count) { return static_cast<double>(count); };
  const double key_rows = real(size.batch * size.kv_heads) * real(size.seq);
  const double keys = tiled_keys(size.seq, options.causal, options.reach());
  const double features = real(size.head_size + size.value_size) / 2;
  const double scores = key_rows * real(size.group) * keys;
  const double key_visits = key_rows / real(tile_queries(size.seq)) * keys * features;
  const double copied = key_rows * features * (1 + real(size.group)) * 2 * width;
  // A score is written and read in fp32, and then again as a weight; backward has their gradients
  // too. Each tile reads the keys and values, and backward adds to their gradients.
  return backward ? (scores * (16 + (5 * width))) + (key_visits * (16 + (3 * width))) + (4 * copied)
                  : (scores * (8 + (2 * width))) + (key_visits * 2 * width) + (2 * copied);
}

}  // namespace tp_plan
