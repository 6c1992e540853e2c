#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/kernel_math/fp8_scaling.hpp"
#include "backend/kernel_math/scores.hpp"
#include "backend/kernel_math/slots.hpp"

namespace tp_plan::cpu {
namespace {

// A cache in fp8 is e4m3 without a scale.

std::uint8_t* fp8_entries(const Shard& cache) {
  return reinterpret_cast<std::uint8_t*>(cache.data);
}

/// Some rows of a cache in fp32. Those of an fp8 cache are put into `widened`.
Matrix cached_rows(const Shard& cache, std::int64_t first, std::int64_t rows,
                   std::vector<float>& widened) {
  const std::int64_t width = cache.box.extent.back();
  if (cache.dtype() != DType::Fp8) return Matrix{floats(cache), width}.from_row(first);
  static const auto kValues = [] {
    std::array<float, 256> values{};
    for (std::size_t bits = 0; bits < values.size(); ++bits) values[bits] = from_fp8(bits, kE4m3);
    return values;
  }();
  widened.resize(rows * width);
  const std::uint8_t* const stored = fp8_entries(cache) + (first * width);
  std::transform(stored, stored + widened.size(), widened.begin(),
                 [](std::uint8_t bits) { return kValues[bits]; });
  return {widened.data(), width};
}

/// Computes attention for the KV heads from `first` up to `end`, which are numbered across all
/// sequences.
void attend_to_cache(const KernelCall& call, std::int64_t first, std::int64_t end) {
  const auto& options = options_of<AttentionOptions>(call);
  const auto [sequences, capacity, kv_heads, group, head_size, value_size, key_len] =
      cached_attention_size(call.inputs[0].box.extent, call.inputs[1].box.extent, options);
  const AttentionOrigin origin = attention_origin(call);
  const Slots slots(call, sequences);
  float* const room = first == 0 ? floats(call.outputs[2]) : helper_scratch(group * capacity);
  std::vector<float> widened;
  for (std::int64_t item = first; item < end; ++item) {
    const std::int64_t query =
        ids(call.inputs[3])[slots.length_at(item / kv_heads, kCachedLength)] - 1;
    const std::int64_t keys = std::min(query + 1, capacity);
    const std::int64_t first_row = ((slots.first * kv_heads) + item) * capacity;
    const auto cached = [&](const Shard& cache) {
      return cached_rows(cache, first_row, keys, widened);
    };
    const Matrix weights{room, keys};
    gemm({group, keys, head_size}, static_cast<float>(options.scale),
         {floats(call.inputs[0]) + (item * group * head_size), head_size},
         cached(call.inputs[1]).transpose(), weights, false);
    const std::int64_t first_seen = options.rules.first_key(query);
    for (std::int64_t member = 0; member < group; ++member) {
      const RowScores rule(options.rules, origin, item % kv_heads, member, query);
      float* const scores = weights.row(member);
      for (std::int64_t key = 0; (first_seen > 0 || options.rules.changes_scores()) && key < keys;
           ++key) {
        const std::int64_t position = held_position(key, query, capacity);
        scores[key] = position < first_seen ? kNoKeys : rule(scores[key], position).value;
      }
      floats(call.outputs[1])[(item * group) + member] = softmax(scores, keys);
    }
    gemm({group, value_size, keys}, 1, weights, cached(call.inputs[2]),
         {floats(call.outputs[0]) + (item * group * value_size), value_size}, false);
  }
}

}  // namespace

void cache_write(const KernelCall& call) {
  const CacheRows cache(call);
  const Rows rows(call.inputs[0]);
  for (std::int64_t row = 0; row < rows.count; ++row) {
    const std::int64_t place = cache.place_of(row, ids(call.inputs[1]));
    if (place < 0) continue;
    const float* const entry = floats(call.inputs[0]) + (row * rows.width);
    if (call.outputs[0].dtype() == DType::Fp8) {
      std::transform(entry, entry + rows.width, fp8_entries(call.outputs[0]) + (place * rows.width),
                     [](float value) { return to_fp8(value, kE4m3); });
    } else {
      std::copy_n(entry, rows.width, floats(call.outputs[0]) + (place * rows.width));
    }
  }
}

void cached_attention(const KernelCall& call, ThreadPool& pool) {
  const AttentionSize size = cached_attention_size(
      call.inputs[0].box.extent, call.inputs[1].box.extent, options_of<AttentionOptions>(call));
  pool.share(size.batch * size.kv_heads, size.seq * (size.head_size + size.value_size),
             [&](std::int64_t first, std::int64_t end) { attend_to_cache(call, first, end); });
}

}  // namespace tp_plan::cpu
