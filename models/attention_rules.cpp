#include "models/definition.hpp"

namespace tp_plan {
namespace {

std::vector<std::string> score_keys() {
  return {"causal",   "scale", "dropout",     "window",           "chunk",
          "soft_cap", "alibi", "temperature", "temperature_span", "scale_by_layer"};
}

void read_scores(const Definition& def) {
  ScoreRules& rules = def.attributes.scores;
  def.read_flag("causal", def.attributes.causal);
  def.read_scale();
  def.read_number("window", rules.window, 1, kMaxDimensionSize);
  def.read_number("chunk", rules.chunk, 1, kMaxDimensionSize);
  def.read_number("soft_cap", rules.soft_cap, 1e-6, 1e9);
  def.read_number("alibi", rules.alibi, 1e-9, 1e3);
  def.read_flag("scale_by_layer", rules.by_layer);
  if (def.node.has("temperature") || def.node.has("temperature_span")) {
    rules.temperature = static_cast<float>(def.node["temperature"].number(0, 1e3));
    rules.temperature_span = def.node["temperature_span"].integer(1, kMaxDimensionSize);
  }
  if (!def.attributes.causal && (rules.reach() > 0 || rules.alibi > 0))
    def.node["causal"].fail("is false, but windows, chunks and ALiBi look only back",
                            "remove one of the two");
}

/// Returns the factors of the queries.
Dims add_query_factors(const Definition& def) {
  def.require_ids_at(-1);
  def.require_heads(0);
  const Dims& query = def.input(0).dims;
  const Dims all = def.add_factors(query, FactorKind::Free);
  def.rule.factors[query.index_of(kSeqDim)].kind = FactorKind::Unsplittable;
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  def.rule.keeps_output = true;
  return all;
}

}  // namespace

void define_attention(const Definition& def) {
  def.takes(3, 4, "queries, keys, values and optionally sinks", score_keys());
  const Dims all = add_query_factors(def);
  const Dims& query = def.input(0).dims;
  const int value_size = def.input(2).dims.back();
  def.require_dims(1, query.slice(0, 3) + last_dims(query, 1));
  def.require_dims(2, query.slice(0, 3) + Dims{value_size > kSeqDim ? value_size : query.back()});
  const Dims value = value_size == query.back()
                         ? last_dims(all, 1)
                         : def.add_factors({value_size}, FactorKind::Unsplittable);
  def.rule.inputs = {all, all.slice(0, 3) + last_dims(all, 1), all.slice(0, 3) + value};
  def.rule.output = all.slice(0, all.size() - 1) + value;
  if (def.has_input(kSinksInput)) {
    def.require_parameter(kSinksInput);
    def.require_dims(kSinksInput, query.slice(2, query.size() - 1));
    def.rule.inputs.push_back(all.slice(2, all.size() - 1));
  }
  read_scores(def);
}

void define_latent_attention(const Definition& def) {
  def.takes(5, 5,
            "queries, a latent, the part of a key that all heads share, and the matrices that make "
            "keys and values of the latent",
            score_keys());
  const Dims& query = def.input(kLatentQuery).dims;
  def.require(query.size() == 4, kLatentQuery,
              "it must be the tokens, the heads and the head size");
  const Dims all = add_query_factors(def);
  def.rule.inputs = {all};
  for (const int input : {kLatent, kSharedKey}) {
    const Dims& dims = def.input(input).dims;
    def.require(dims.size() == 3 && dims.slice(0, 2) == query.slice(0, 2), input,
                "it must be the queries' tokens and one more dimension");
    def.rule.inputs.push_back(all.slice(0, 2) +
                              def.add_factors({dims.back()}, FactorKind::Unsplittable));
  }
  for (const int input : {kKeyMatrix, kValueMatrix}) {
    const Dims& dims = def.input(input).dims;
    def.require_parameter(input);
    def.require(
        dims.size() == 3 && dims[0] == query[2] && dims[2] == def.input(kLatent).dims.back(), input,
        "it must be [heads, features, latent]");
    def.rule.inputs.push_back(Dims{all[2]} + def.add_factors({dims[1]}, FactorKind::Unsplittable) +
                              Dims{def.rule.inputs[kLatent].back()});
  }
  const Shape sizes = def.graph.shape_of(
      {query.back(), def.input(kKeyMatrix).dims[1], def.input(kSharedKey).dims.back()});
  def.require(
      sizes[0] == sizes[1] + sizes[2], kLatentQuery,
      fmt::format("a head must be as wide as a key's two parts, {} + {}", sizes[1], sizes[2]));
  def.rule.output = all.slice(0, 3) + Dims{def.rule.inputs[kValueMatrix][1]};
  read_scores(def);
}

}  // namespace tp_plan
