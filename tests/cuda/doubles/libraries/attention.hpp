#pragma once

#include "backend/cuda/fused_attention.hpp"

// Attention by its definition, in fp32.

namespace tp_plan::doubles {

/// Where a tensor of [tokens, heads, size] lies.
struct TokenRows {
  std::byte* data = nullptr;
  DType dtype = DType::Bf16;
  std::int64_t tokens = 0;
  std::int64_t heads = 0;
  std::int64_t size = 0;
  std::int64_t stride = 0;

  [[nodiscard]] std::int64_t width() const { return heads * size; }
  [[nodiscard]] std::byte* start_of(std::int64_t token) const {
    return data + (token * stride * bytes_per_element(dtype));
  }
};

struct AttentionTensors {
  AttentionTensors(const cuda::FusedShape& shape, const cuda::FusedOperands& operands);

  TokenRows query, key, value, out;
  TokenRows out_gradient, query_gradient, key_gradient, value_gradient;
};

/// `result_factor` is 1, unless the results are meant to be wrong.
void attention_forward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                       float result_factor);
/// Like cuDNN, this relies on the output and the log-sums of the forward pass.
void attention_backward(const cuda::FusedShape& shape, const cuda::FusedOperands& operands,
                        float result_factor);

inline std::int64_t query_rows(const cuda::FusedShape& shape) {
  return shape.batch * shape.heads * shape.seq;
}

}  // namespace tp_plan::doubles
