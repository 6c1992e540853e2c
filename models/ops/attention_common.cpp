#include "models/ops/attention_common.hpp"

#include <algorithm>

#include "program/attention.hpp"

namespace tp_plan {
namespace {

/// The entries that a query of sparse attention sees on average, besides any window.
double seen_entries(const Graph& graph, const Operator& op) {
  const Selection selection = op.as<AttentionAttributes>().selection.value_or(Selection{});
  const std::int64_t entries = graph.dims[kSeqDim].size / selection.ratio;
  const Tensor& last = graph.tensors[op.inputs.back()];
  if (entries == 0 || last.role == TensorRole::Parameter) return 0;
  return visible_keys(entries, true,
                      last.selects ? graph.dims[last.dims.back()].size * selection.block : 0);
}

}  // namespace

std::vector<std::string> attention_keys() {
  return {"causal",        "scale", "dropout",     "window",           "chunk",
          "soft_cap",      "alibi", "temperature", "temperature_span", "temperature_offset",
          "scale_by_layer"};
}

AttentionAttributes read_attention(const Definition& def, bool usually_causal) {
  AttentionAttributes attention{usually_causal};
  ScoreRules& rules = attention.scores;
  def.read_flag("causal", attention.causal);
  attention.scale = def.read_scale();
  def.read_number("window", rules.window, 1, kMaxDimensionSize);
  def.read_number("chunk", rules.chunk, 1, kMaxDimensionSize);
  def.read_number("soft_cap", rules.soft_cap, 1e-6, 1e9);
  def.read_number("alibi", rules.alibi, 1e-9, 1e3);
  def.read_flag("scale_by_layer", rules.by_layer);
  if (def.node.has("temperature") || def.node.has("temperature_span")) {
    rules.temperature = static_cast<float>(def.node["temperature"].number(0, 1e3));
    rules.temperature_span = def.node["temperature_span"].integer(1, kMaxDimensionSize);
  }
  def.read_number("temperature_offset", rules.temperature_offset, 0, 1);
  if (!attention.causal && (rules.reach() > 0 || rules.alibi > 0))
    def.node["causal"].fail("is false, but windows, chunks and ALiBi look only back",
                            "remove one of the two");
  return attention;
}

AttentionAttributes read_sparse_attention(const Definition& def, int choices) {
  def.node.allow_keys({"name", "op", "inputs", "scale", "ratio", "block", "window"});
  def.require(def.input(0).dims[0] == kSeqDim, 0, "sparse attention needs seq first");
  const Selection selection = def.read_selection();
  if (choices >= 0)
    def.require(def.input(choices).selects == selection, choices,
                "it must come from an indexer that has this operator's ratio and block");
  return {.scale = def.read_scale(), .selection = selection};
}

Dims add_query_factors(const Definition& def, bool any_length) {
  def.require_ids_at(-1);
  def.require_heads(0, false, any_length);
  const Dims& query = def.input(0).dims;
  const Dims all = def.add_factors(query, FactorKind::Free);
  def.rule.factors[1 - query.index_of(kBatchDim)].kind = FactorKind::Unsplittable;
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  def.rule.keeps_output = true;
  return all;
}

double attention_training_flops(const Graph& graph, const Operator& op) {
  const auto elements = [&](int tensor) {
    return static_cast<double>(element_count(graph.shape_of(graph.tensors[tensor].dims)));
  };
  const auto& attention = op.as<AttentionAttributes>();
  const std::int64_t seq = graph.dims[graph.key_dim(op)].size;
  double keys = visible_keys(seq, attention.causal, attention.scores.within(seq).reach());
  if (attention.selection)
    keys = (attention.scores.window > 0 ? keys : 0) + seen_entries(graph, op);
  return (1 + (2 * gradient_passes(graph, op.output))) * 2 *
         (elements(op.inputs[0]) + elements(op.output)) * keys;
}

std::int64_t cache_capacity(const Operator& op, std::int64_t seq_len) {
  const ScoreRules& scores = op.as<AttentionAttributes>().scores;
  std::int64_t tokens = seq_len;
  for (const std::int64_t span : {scores.window, scores.chunk}) {
    if (span > 0) tokens = std::min(tokens, span);
  }
  return round_up(tokens, kScoreRowMultiple);
}

void shrink_attention(Operator& op, const ShardMultiples&, Graph&) {
  constexpr std::int64_t kShortSpan = 5;
  ScoreRules& scores = op.as<AttentionAttributes>().scores;
  for (std::int64_t* span : {&scores.window, &scores.chunk, &scores.temperature_span})
    *span = std::min(*span, kShortSpan);
  if (auto& selection = op.as<AttentionAttributes>().selection) shrink_selection(*selection);
}

}  // namespace tp_plan
