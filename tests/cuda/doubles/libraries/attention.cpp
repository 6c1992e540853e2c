#include "tests/cuda/doubles/libraries/attention.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/cuda/doubles/machine/numbers.hpp"

namespace tp_plan::doubles {
namespace {

/// A tensor of [tokens, heads, head size], as floats.
class HeadVectors {
 public:
  /// Zeros, unless it `loads`.
  HeadVectors(const TokenRows& stored, bool loads)
      : stored_(stored), values_(stored.tokens * stored.width()) {
    for (std::int64_t token = 0; loads && token < stored.tokens; ++token)
      load_floats(stored.dtype, stored.start_of(token), of_token(token));
  }

  std::span<float> operator[](std::int64_t row) {
    return std::span(values_).subspan(row * stored_.size, stored_.size);
  }
  void store() {
    for (std::int64_t token = 0; token < stored_.tokens; ++token)
      store_floats(stored_.dtype, of_token(token), stored_.start_of(token));
  }

 private:
  std::span<float> of_token(std::int64_t token) {
    return std::span(values_).subspan(token * stored_.width(), stored_.width());
  }

  TokenRows stored_;
  std::vector<float> values_;
};

/// The rows of one query and of the keys that it sees.
struct QueryView {
  std::int64_t row = 0;
  std::vector<std::int64_t> keys;
};

/// `index` counts as the log-sums do, over [batch, heads, seq].
QueryView view_of(const cuda::FusedShape& shape, std::int64_t index) {
  const std::int64_t position = index % shape.seq;
  const std::int64_t head = index / shape.seq % shape.heads;
  const std::int64_t sample = index / shape.seq / shape.heads;
  const auto token = [&](std::int64_t at, std::int64_t tokens) {
    return shape.seq_first ? (at * shape.batch) + sample : (sample * tokens) + at;
  };
  QueryView view{(token(position, shape.seq) * shape.heads) + head, {}};
  const std::int64_t kv_head = head / (shape.heads / shape.kv_heads);
  const std::int64_t first =
      shape.window > 0 ? std::max<std::int64_t>(0, position + 1 - shape.window) : 0;
  for (std::int64_t at = first; at < (shape.causal ? position + 1 : shape.keys()); ++at) {
    view.keys.push_back((token(at, shape.keys()) * shape.kv_heads) + kv_head);
  }
  return view;
}

float head_dot(std::span<const float> left, std::span<const float> right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0F);
}

void add_scaled(std::span<float> sum, float factor, std::span<const float> term) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term[i];
}

float log_sum_exp(const std::vector<float>& scores) {
  const float largest = std::ranges::max(scores);
  float sum = 0;
  for (const float score : scores) sum += std::exp(score - largest);
  return largest + std::log(sum);
}

}  // namespace

AttentionTensors::AttentionTensors(const cuda::FusedShape& shape,
                                   const cuda::FusedOperands& operands) {
  const auto rows = [&](std::byte* data, std::int64_t heads, std::int64_t size,
                        std::int64_t stride) {
    return TokenRows{data,  shape.dtype, shape.batch * shape.seq,
                     heads, size,        stride > 0 ? stride : heads * size};
  };
  query = rows(operands.query, shape.heads, shape.head_size, shape.query_stride);
  key = rows(operands.key, shape.kv_heads, shape.head_size, shape.key_stride);
  value = rows(operands.value, shape.kv_heads, shape.value_size, shape.value_stride);
  out = rows(operands.out, shape.heads, shape.value_size, 0);
  out_gradient = rows(operands.out_gradient, shape.heads, shape.value_size, 0);
  query_gradient =
      rows(operands.query_gradient, shape.heads, shape.head_size, shape.query_gradient_stride);
  key_gradient =
      rows(operands.key_gradient, shape.kv_heads, shape.head_size, shape.key_gradient_stride);
  value_gradient =
      rows(operands.value_gradient, shape.kv_heads, shape.value_size, shape.value_gradient_stride);
  for (TokenRows* of_keys : {&key, &value, &key_gradient, &value_gradient})
    of_keys->tokens = shape.batch * shape.keys();
}

void attention_forward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                       float result_factor) {
  const AttentionTensors tensors(shape, operands);
  HeadVectors query(tensors.query, true);
  HeadVectors key(tensors.key, true);
  HeadVectors value(tensors.value, true);
  HeadVectors out(tensors.out, false);
  std::vector<float> log_sums(query_rows(shape));
  for (std::int64_t index = 0; index < query_rows(shape); ++index) {
    const auto [row, keys] = view_of(shape, index);
    std::vector<float> scores(keys.size());
    for (std::size_t i = 0; i < keys.size(); ++i) {
      scores[i] = shape.scale * head_dot(query[row], key[keys[i]]);
    }
    log_sums[index] = log_sum_exp(scores);
    for (std::size_t i = 0; i < keys.size(); ++i) {
      add_scaled(out[row], result_factor * std::exp(scores[i] - log_sums[index]), value[keys[i]]);
    }
  }
  out.store();
  store_floats(DType::Fp32, log_sums, operands.log_sums);
}

void attention_backward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                        float result_factor) {
  const AttentionTensors tensors(shape, operands);
  HeadVectors query(tensors.query, true);
  HeadVectors key(tensors.key, true);
  HeadVectors value(tensors.value, true);
  HeadVectors out(tensors.out, true);
  HeadVectors out_gradient(tensors.out_gradient, true);
  const auto log_sums = load_floats(DType::Fp32, operands.log_sums, query_rows(shape));
  HeadVectors query_gradient(tensors.query_gradient, false);
  HeadVectors key_gradient(tensors.key_gradient, false);
  HeadVectors value_gradient(tensors.value_gradient, false);
  for (std::int64_t index = 0; index < query_rows(shape); ++index) {
    const auto [row, keys] = view_of(shape, index);
    const float mean_gradient = head_dot(out_gradient[row], out[row]);
    for (const std::int64_t seen : keys) {
      const float score = shape.scale * head_dot(query[row], key[seen]);
      const float weight = result_factor * std::exp(score - log_sums[index]);
      const float score_gradient =
          shape.scale * weight * (head_dot(out_gradient[row], value[seen]) - mean_gradient);
      add_scaled(value_gradient[seen], weight, out_gradient[row]);
      add_scaled(query_gradient[row], score_gradient, key[seen]);
      add_scaled(key_gradient[seen], score_gradient, query[row]);
    }
  }
  query_gradient.store();
  key_gradient.store();
  value_gradient.store();
}

}  // namespace tp_plan::doubles
