#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/json.hpp"
#include "models/graph.hpp"

namespace tp_plan {

/// What takes the place of each layer's MLP. An expert's inner size is the transformer's `ffn`.
struct ExpertsSpec {
  std::int64_t count = 0;
  std::int64_t top_k = 0;
  bool normalised = true;
  std::int64_t shared_ffn = 0;  // of an MLP that all tokens pass through, behind a sigmoid gate
};

/// A decoder-only transformer, in words that no model family owns.
struct TransformerSpec {
  std::int64_t hidden = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  std::int64_t ffn = 0;
  std::int64_t vocab = 0;
  std::int64_t max_positions = 0;
  int layers = 0;

  OpKind norm{};
  double epsilon = 0;
  Nonlinearity activation{};
  bool gated = false;
  bool tied = false;
  bool attention_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // on each head of the queries and keys
  std::optional<ExpertsSpec> experts;
  bool scale_attention = true;
  bool rotary = false;  // or else a learned table of positions
  double theta = 0;
  std::optional<RotaryScaling> scaling;
  std::optional<std::int64_t> padding_id;

  double deviation = 0;
  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;
};

/// The graph file of such a model. `checkpoint` is a family's table of tensor names.
Json transformer_document(const TransformerSpec& spec, const JsonNode& checkpoint);

}  // namespace tp_plan
