#include <cmath>

#include "backend/cpu/blas.hpp"
#include "backend/cpu/kernels.hpp"
#include "backend/cpu/math.hpp"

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
        call_(call),
        sample_(sample),
        head_(head),
        first_(first),
        rows(std::min(kAttentionTile, size_.seq - first)),
        keys(options_.causal ? first + rows : size_.seq),
        head_size(size_.head_size),
        scale(static_cast<float>(options_.scale)) {}

  /// This tile's rows of an operand that has a row for each query.
  [[nodiscard]] Matrix per_query(const Shard& shard) const {
    return head_of(shard, size_.kv_heads * size_.group, head_).from_row(first_);
  }
  [[nodiscard]] Matrix per_key(const Shard& shard) const {
    return head_of(shard, size_.kv_heads, head_ / size_.group);
  }

  [[nodiscard]] Matrix scores(float* workspace) const {
    const Matrix result{workspace, keys};
    gemm({rows, keys, head_size}, scale, per_query(call_.inputs[0]),
         per_key(call_.inputs[1]).transpose(), result, false);
    return result;
  }

  /// Zeroes the future of a row, and returns how many keys it sees.
  std::int64_t mask(float* scores, std::int64_t row) const {
    const std::int64_t visible = options_.causal ? first_ + row + 1 : keys;
    std::fill(scores + visible, scores + keys, 0.0F);
    return visible;
  }

  void drop_out(float* values, std::int64_t row) const {
    if (options_.dropout.probability == 0) return;
    const WeightIndexing step = weight_indexing(call_);
    const std::int64_t start = step.first + (sample_ * step.sample) +
                               (head_ / size_.group * step.kv_head) +
                               (head_ % size_.group * step.member) + ((first_ + row) * step.query);
    const DropoutMask factor(options_.dropout, *call_.context);
    for (std::int64_t key = 0; key < keys; ++key) values[key] *= factor(start + key);
  }

 private:
  [[nodiscard]] Matrix head_of(const Shard& shard, std::int64_t heads, std::int64_t head) const {
    const std::int64_t width = shard.box.extent.back();
    const std::int64_t token = heads * width;
    const bool seq_first = options_.seq_dim == 0;
    return {floats(shard) + (sample_ * token * (seq_first ? 1 : size_.seq)) + (head * width),
            token * (seq_first ? size_.batch : 1)};
  }

  const AttentionOptions& options_;
  AttentionSize size_;
  const KernelCall& call_;
  std::int64_t sample_;
  std::int64_t head_;
  std::int64_t first_;

 public:
  std::int64_t rows;
  std::int64_t keys;
  std::int64_t head_size;
  float scale;
};

template <class Visit>
void for_each_tile(const KernelCall& call, const Visit& visit) {
  const AttentionSize size =
      attention_size(call.inputs[0].box.extent, options_of<AttentionOptions>(call));
  for (std::int64_t sample = 0; sample < size.batch; ++sample) {
    for (std::int64_t head = 0; head < size.kv_heads * size.group; ++head) {
      for (std::int64_t first = 0; first < size.seq; first += kAttentionTile)
        visit(Tile(call, sample, head, first));
    }
  }
}

}  // namespace

void attention(const KernelCall& call) {
  for_each_tile(call, [&](const Tile& tile) {
    const Matrix weights = tile.scores(floats(call.outputs[2]));
    const Matrix log_sums = tile.per_query(call.outputs[1]);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      float* const scores = weights.row(row);
      const std::int64_t visible = tile.mask(scores, row);
      const float most = maximum(scores, visible);
      store(scores, visible, false, [=](std::int64_t i) { return exponential(scores[i] - most); });
      const auto sum =
          static_cast<float>(total(visible, [=](std::int64_t i) { return scores[i]; }));
      store(scores, visible, false,
            [=, share = 1 / sum](std::int64_t i) { return scores[i] * share; });
      *log_sums.row(row) = most + std::log(sum);
      tile.drop_out(scores, row);
    }
    gemm({tile.rows, tile.head_size, tile.keys}, 1, weights, tile.per_key(call.inputs[2]),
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
    log_sum = std::max(log_sum, added) + std::log1p(std::exp(-std::abs(log_sum - added)));
    float* const out = floats(call.outputs[0]) + (row * rows.width);
    store(
        out, rows.width, true,
        [out, part = floats(call.inputs[0]) + (row * rows.width),
         share = std::exp(added - log_sum)](std::int64_t i) { return share * (part[i] - out[i]); });
  }
}

void attention_backward(const KernelCall& call) {
  const Shard& query_gradient = call.outputs[1];
  const Shard& key_gradient = call.outputs[2];
  const Shard& value_gradient = call.outputs[3];
  start_sum(key_gradient);
  start_sum(value_gradient);
  for_each_tile(call, [&](const Tile& tile) {
    const Matrix weights = tile.scores(floats(call.outputs[0]));
    const Matrix gradients = weights.from_row(tile.rows);
    const Matrix out = tile.per_query(call.inputs[3]);
    const Matrix log_sums = tile.per_query(call.inputs[4]);
    const Matrix incoming = tile.per_query(call.inputs[5]);
    gemm({tile.rows, tile.keys, tile.head_size}, 1, incoming,
         tile.per_key(call.inputs[2]).transpose(), gradients, false);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      float* const weight = weights.row(row);
      float* const gradient = gradients.row(row);
      store(weight, tile.mask(weight, row), false,
            [=, log_sum = *log_sums.row(row)](std::int64_t i) {
              return exponential(weight[i] - log_sum);
            });
      // The weighted mean of a row's gradients is also its output times the output's gradient.
      const auto mean =
          static_cast<float>(total(tile.head_size, [y = out.row(row), dy = incoming.row(row)](
                                                       std::int64_t i) { return y[i] * dy[i]; }));
      tile.drop_out(gradient, row);
      store(gradient, tile.keys, false,
            [=](std::int64_t i) { return weight[i] * (gradient[i] - mean); });
      tile.drop_out(weight, row);
    }
    const ProductSize for_keys{tile.keys, tile.head_size, tile.rows};
    gemm(for_keys, 1, weights.transpose(), incoming, tile.per_key(value_gradient), true);
    gemm(for_keys, tile.scale, gradients.transpose(), tile.per_query(call.inputs[0]),
         tile.per_key(key_gradient), true);
    gemm({tile.rows, tile.head_size, tile.keys}, tile.scale, gradients,
         tile.per_key(call.inputs[1]), tile.per_query(query_gradient), query_gradient.accumulate);
  });
}

}  // namespace tp_plan::cpu
