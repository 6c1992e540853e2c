#include "program/kernel.hpp"

namespace tp_plan {

MatmulSize matmul_size(const Shape& a, const Shape& result, const MatmulOptions& options) {
  const int first_m = options.batch_dims;
  const int first_n = first_m + options.m_dims;
  const Shape k = options.transpose_a ? a.slice(first_m, a.size() - options.m_dims)
                                      : a.slice(first_n, a.size());
  return {element_count(result.slice(0, first_m)), element_count(result.slice(first_m, first_n)),
          element_count(result.slice(first_n, result.size())), element_count(k)};
}

AttentionSize attention_size(const Shape& query, const AttentionOptions& options) {
  return {query[1 - options.seq_dim],
          query[options.seq_dim],
          query[2],
          element_count(query.slice(3, query.size() - 1)),
          query.back(),
          options.value_size > 0 ? options.value_size : query.back(),
          options.key_len > 0 ? options.key_len : query[options.seq_dim]};
}

ScoreRules ScoreRules::within(std::int64_t length) const {
  ScoreRules rules = *this;
  if (window >= length) rules.window = 0;
  if (chunk >= length) rules.chunk = 0;
  if (temperature_span > length) rules.temperature_span = 0;
  return rules;
}

AttentionSize cached_attention_size(const Shape& query, const Shape& keys,
                                    const AttentionOptions& options) {
  const std::int64_t kv_heads = keys.size() > 3 ? keys[1] : 1;
  return {query[0],     keys[keys.size() - 2],
          kv_heads,     element_count(query.slice(2, query.size() - 1)) / kv_heads,
          query.back(), options.value_size};
}

}  // namespace tp_plan
