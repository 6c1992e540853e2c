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
  /// Zeros, without `data`.
  HeadVectors(const cuda::FusedShape& shape, std::int64_t rows, std::int64_t size,
              const std::byte* data = nullptr)
      : dtype_(shape.dtype), size_(size), values_(rows * size) {
    if (data != nullptr) load_floats(dtype_, data, values_);
  }

  std::span<float> operator[](std::int64_t row) {
    return std::span(values_).subspan(row * size_, size_);
  }
  void store(std::byte* data) const { store_floats(dtype_, values_, data); }

 private:
  DType dtype_;
  std::int64_t size_;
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
  const auto token = [&](std::int64_t at) {
    return shape.seq_first ? (at * shape.batch) + sample : (sample * shape.seq) + at;
  };
  QueryView view{(token(position) * shape.heads) + head, {}};
  const std::int64_t kv_head = head / (shape.heads / shape.kv_heads);
  const std::int64_t first =
      shape.window > 0 ? std::max<std::int64_t>(0, position + 1 - shape.window) : 0;
  for (std::int64_t at = first; at < (shape.causal ? position + 1 : shape.seq); ++at) {
    view.keys.push_back((token(at) * shape.kv_heads) + kv_head);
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

void attention_forward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                       float result_factor) {
  HeadVectors query(shape, query_rows(shape), shape.head_size, operands.query);
  HeadVectors key(shape, key_rows(shape), shape.head_size, operands.key);
  HeadVectors value(shape, key_rows(shape), shape.value_size, operands.value);
  HeadVectors out(shape, query_rows(shape), shape.value_size);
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
  out.store(operands.out);
  store_floats(DType::Fp32, log_sums, operands.log_sums);
}

void attention_backward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                        float result_factor) {
  HeadVectors query(shape, query_rows(shape), shape.head_size, operands.query);
  HeadVectors key(shape, key_rows(shape), shape.head_size, operands.key);
  HeadVectors value(shape, key_rows(shape), shape.value_size, operands.value);
  HeadVectors out(shape, query_rows(shape), shape.value_size, operands.out);
  HeadVectors out_gradient(shape, query_rows(shape), shape.value_size, operands.out_gradient);
  const auto log_sums = load_floats(DType::Fp32, operands.log_sums, query_rows(shape));
  HeadVectors query_gradient(shape, query_rows(shape), shape.head_size);
  HeadVectors key_gradient(shape, key_rows(shape), shape.head_size);
  HeadVectors value_gradient(shape, key_rows(shape), shape.value_size);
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
  query_gradient.store(operands.query_gradient);
  key_gradient.store(operands.key_gradient);
  value_gradient.store(operands.value_gradient);
}

}  // namespace tp_plan::doubles
