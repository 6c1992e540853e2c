#include <cmath>

#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/cpu/math.hpp"
#include "backend/kernel_math/scores.hpp"

// Attention holds the scores of one tile of queries at a time, and backward computes them again
// from the saved log-sum-exp, so memory grows linearly with the sequence.

namespace tp_plan::cpu {
namespace {

/// Some query rows of one head of one sample, and the keys that they can see.
class Tile {
 public:
  Tile(const KernelCall& call, std::int64_t sample, std::int64_t head, std::int64_t first)
      : options_(options_of<AttentionOptions>(call)),
        size_(attention_size(call.inputs[0].box.extent, options_)),
        origin_(attention_origin(call)),
        call_(call),
        sample_(sample),
        head_(head),
        first_(first),
        first_key_(std::min(first_seen(0), size_.key_len - 1)),
        rows(std::min(kAttentionTile, size_.seq - first)),
        keys((options_.causal ? first + rows : size_.key_len) - first_key_),
        head_size(size_.head_size),
        value_size(size_.value_size),
        scale(static_cast<float>(options_.scale)) {}

  /// This tile's rows of an operand that has a row for each query.
  [[nodiscard]] Matrix per_query(const Shard& shard) const {
    return head_of(shard, size_.kv_heads * size_.group, head_).from_row(first_);
  }
  [[nodiscard]] Matrix per_key(const Shard& shard) const {
    return head_of(shard, size_.kv_heads, head_ / size_.group).from_row(first_key_);
  }

  [[nodiscard]] Matrix scores(float* workspace) const {
    const Matrix result{workspace, keys};
    gemm({rows, keys, head_size}, scale, per_query(call_.inputs[0]),
         per_key(call_.inputs[1]).transpose(), result, false);
    return result;
  }

  /// Sets the scores of the keys that a row cannot see to `filler`. Returns whether it sees any
  /// key.
  bool mask(float* scores, std::int64_t row, float filler = 0) const {
    const std::int64_t end = options_.causal ? first_ + row + 1 - first_key_ : keys;
    const std::int64_t first = std::min(first_seen(row) - first_key_, end);
    std::fill(scores, scores + first, filler);
    std::fill(scores + end, scores + keys, filler);
    return first < end;
  }

  /// Applies the score rules, such as soft-capping and ALiBi, to a row's dot products. If
  /// `gradients` of the scores are given, it subtracts `mean` from them and propagates them back to
  /// the dot products. Returns whether there are any rules.
  bool apply_rules(float* scores, std::int64_t row, float* gradients = nullptr,
                   float mean = 0) const {
    if (!options_.rules.changes_scores()) return false;
    const RowScores rule(options_.rules, origin_, head_ / size_.group, head_ % size_.group,
                         origin_.query + first_ + row);
    for (std::int64_t key = 0; key < keys; ++key) {
      const ValueAndSlope score = rule(scores[key], origin_.key + first_key_ + key);
      scores[key] = score.value;
      if (gradients != nullptr) gradients[key] = (gradients[key] - mean) * score.slope;
    }
    return true;
  }

  void drop_out(float* values, std::int64_t row) const {
    if (options_.dropout.probability == 0) return;
    const WeightIndexing strides = weight_indexing(origin_);
    const std::int64_t start =
        strides.first + (sample_ * strides.sample) + (head_ / size_.group * strides.kv_head) +
        (head_ % size_.group * strides.member) + ((first_ + row) * strides.query);
    const DropoutMask factor(options_.dropout, *call_.context);
    for (std::int64_t key = 0; key < keys; ++key) values[key] *= factor(start + first_key_ + key);
  }

 private:
  /// The first key that a row sees, as an index into all of the kernel's keys.
  [[nodiscard]] std::int64_t first_seen(std::int64_t row) const {
    return std::max<std::int64_t>(
        0, options_.rules.first_key(origin_.query + first_ + row) - origin_.key);
  }

  [[nodiscard]] Matrix head_of(const Shard& shard, std::int64_t heads, std::int64_t head) const {
    const std::int64_t width = shard.box.extent.back();
    const std::int64_t token = heads * width;
    const bool seq_first = options_.seq_dim == 0;
    return {
        floats(shard) + (sample_ * token * (seq_first ? 1 : shard.box.extent[1])) + (head * width),
        token * (seq_first ? size_.batch : 1)};
  }

  const AttentionOptions& options_;
  AttentionSize size_;
  AttentionOrigin origin_;
  const KernelCall& call_;
  std::int64_t sample_;
  std::int64_t head_;
  std::int64_t first_;
  std::int64_t first_key_;

 public:
  std::int64_t rows;
  std::int64_t keys;
  std::int64_t head_size;
  std::int64_t value_size;
  float scale;
};

/// Calls `visit(tile, scratch)` for each tile, with scratch for `score_tiles` tiles of scores. The
/// heads of a group add to the same key and value gradients, so one thread handles them all.
template <class Visit>
void for_each_tile(const KernelCall& call, ThreadPool& pool, const Shard& workspace,
                   int score_tiles, const Visit& visit) {
  const AttentionSize size =
      attention_size(call.inputs[0].box.extent, options_of<AttentionOptions>(call));
  const std::int64_t scores = score_tiles * std::min(size.seq, kAttentionTile) * size.key_len;
  pool.share(size.batch * size.kv_heads, size.group * size.seq * size.key_len,
             [&](std::int64_t first_item, std::int64_t end) {
               float* const room = first_item == 0 ? floats(workspace) : helper_scratch(scores);
               const std::int64_t heads = size.kv_heads * size.group;
               for (std::int64_t head = first_item * size.group; head < end * size.group; ++head) {
                 for (std::int64_t first = 0; first < size.seq; first += kAttentionTile)
                   visit(Tile(call, head / heads, head % heads, first), room);
               }
             });
}

}  // namespace

float softmax(float* scores, std::int64_t count) {
  const float most = maximum(scores, count);
  const auto sum = static_cast<float>(
      total(count, [=](std::int64_t i) { return scores[i] = exponential(scores[i] - most); }));
  store(scores, count, false, [=, share = 1 / sum](std::int64_t i) { return scores[i] * share; });
  return most + std::log(sum);
}

void attention(const KernelCall& call, ThreadPool& pool) {
  for_each_tile(call, pool, call.outputs[2], 1, [&](const Tile& tile, float* room) {
    const Matrix weights = tile.scores(room);
    const Matrix log_sums = tile.per_query(call.outputs[1]);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      tile.apply_rules(weights.row(row), row);
      if (tile.mask(weights.row(row), row, -INFINITY)) {
        *log_sums.row(row) = softmax(weights.row(row), tile.keys);
      } else {
        *log_sums.row(row) = kNoKeys;
        tile.mask(weights.row(row), row);
      }
      tile.drop_out(weights.row(row), row);
    }
    gemm({tile.rows, tile.value_size, tile.keys}, 1, weights, tile.per_key(call.inputs[2]),
         tile.per_query(call.outputs[0]), false);
  });
}

void merge_attention(const KernelCall& call) {
  const Rows rows(call.inputs[0]);
  if (!call.outputs[0].accumulate) {
    for (const int i : {0, 1})
      std::copy_n(floats(call.inputs[i]), call.inputs[i].box.size(), floats(call.outputs[i]));
    return;
  }
  for (std::int64_t row = 0; row < rows.count; ++row) {
    float& log_sum = floats(call.outputs[1])[row];
    const float added = floats(call.inputs[1])[row];
    log_sum = log_add(log_sum, added);
    float* const out = floats(call.outputs[0]) + (row * rows.width);
    store(
        out, rows.width, true,
        [out, part = floats(call.inputs[0]) + (row * rows.width),
         share = std::exp(added - log_sum)](std::int64_t i) { return share * (part[i] - out[i]); });
  }
}

void attention_backward(const KernelCall& call, ThreadPool& pool) {
  const Shard& query_gradient = call.outputs[1];
  const Shard& key_gradient = call.outputs[2];
  const Shard& value_gradient = call.outputs[3];
  start_sum(key_gradient);
  start_sum(value_gradient);
  for_each_tile(call, pool, call.outputs[0], 2, [&](const Tile& tile, float* room) {
    const Matrix weights = tile.scores(room);
    const Matrix gradients = weights.from_row(tile.rows);
    const Matrix out = tile.per_query(call.inputs[3]);
    const Matrix log_sums = tile.per_query(call.inputs[4]);
    const Matrix incoming = tile.per_query(call.inputs[5]);
    gemm({tile.rows, tile.keys, tile.value_size}, 1, incoming,
         tile.per_key(call.inputs[2]).transpose(), gradients, false);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      float* const weight = weights.row(row);
      float* const gradient = gradients.row(row);
      // Softmax's backward needs the weighted mean of a row's gradients. That equals the dot
      // product of the row's output with the output's gradient.
      const auto mean =
          static_cast<float>(total(tile.value_size, [y = out.row(row), dy = incoming.row(row)](
                                                        std::int64_t i) { return y[i] * dy[i]; }));
      tile.drop_out(gradient, row);
      const float left = tile.apply_rules(weight, row, gradient, mean) ? 0 : mean;
      // This covers masked keys too, because whole vectors are faster than the visible keys alone.
      for_each_index(tile.keys, [=, log_sum = *log_sums.row(row)](std::int64_t i) {
        weight[i] = exponential(weight[i] - log_sum);
        gradient[i] = weight[i] * (gradient[i] - left);
      });
      tile.mask(weight, row);
      tile.mask(gradient, row);
      tile.drop_out(weight, row);
    }
    gemm({tile.keys, tile.value_size, tile.rows}, 1, weights.transpose(), incoming,
         tile.per_key(value_gradient), true);
    gemm({tile.keys, tile.head_size, tile.rows}, tile.scale, gradients.transpose(),
         tile.per_query(call.inputs[0]), tile.per_key(key_gradient), true);
    gemm({tile.rows, tile.head_size, tile.keys}, tile.scale, gradients,
         tile.per_key(call.inputs[1]), tile.per_query(query_gradient), query_gradient.accumulate);
  });
}

}  // namespace tp_plan::cpu
