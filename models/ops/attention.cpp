#include "models/ops/attention_common.hpp"

namespace tp_plan {
namespace {

/// `factors` are those of the batch, the heads, the group, the queries and the keys; -1 for none.
void add_bias(const Definition& def, const Dims& factors) {
  constexpr std::string_view kLetters = "bhgqk";
  const Dims& dims = def.input(kBiasInput).dims;
  const std::string letters = def.node["bias"].text();
  Dims own;
  for (int dim = 0; dim < dims.size() && length(letters) == dims.size(); ++dim) {
    const std::size_t role = kLetters.find(letters[dim]);
    const int factor = role == std::string_view::npos ? -1 : factors[static_cast<int>(role)];
    if (factor >= 0 && !own.contains(factor) && def.rule.factors[factor].dim == dims[dim])
      own.push_back(factor);
  }
  if (own.size() != dims.size())
    def.node["bias"].fail(
        fmt::format("does not describe [{}]", join(def.graph.labels(dims))),
        "give a letter for each: b for batch, h for heads, g for the group, q and k for tokens");
  def.rule.inputs.push_back(own);
}

void define_attention(const Definition& def) {
  std::vector<std::string> keys = attention_keys();
  keys.insert(keys.end(), {"bias", "written_out"});
  const bool has_bias = def.node.has("bias");
  def.takes(has_bias ? 4 : 3, 4, "queries, keys, values, and optionally sinks or a bias", keys);
  const Dims all = add_query_factors(def, /*any_length=*/true);
  const Dims& query = def.input(0).dims;
  const int tokens = 1 - query.index_of(kBatchDim);
  def.require_heads(1, false, /*any_length=*/true);
  Dims key = query.slice(0, 3);
  if (def.input(1).dims[tokens] != kBatchDim) key[tokens] = def.input(1).dims[tokens];
  const bool is_cross = key[tokens] != query[tokens];
  Dims of_keys = all.slice(0, 3);
  if (is_cross || has_bias)
    of_keys[tokens] = def.add_factors({key[tokens]}, FactorKind::Unsplittable)[0];
  const int value_size = def.input(2).dims.back();
  def.require_dims(1, key + last_dims(query, 1));
  def.require_dims(2, key + Dims{value_size > kSeqDim ? value_size : query.back()});
  const Dims value = value_size == query.back()
                         ? last_dims(all, 1)
                         : def.add_factors({value_size}, FactorKind::Unsplittable);
  def.rule.inputs = {all, of_keys + last_dims(all, 1), of_keys + value};
  def.rule.output = all.slice(0, all.size() - 1) + value;
  if (has_bias) {
    add_bias(def, {1 - tokens, 2, all.size() > 4 ? 3 : -1, tokens, of_keys[tokens]});
  } else if (def.has_input(kSinksInput)) {
    def.require_parameter(kSinksInput);
    def.require_dims(kSinksInput, query.slice(2, query.size() - 1));
    def.rule.inputs.push_back(all.slice(2, all.size() - 1));
  }
  AttentionAttributes attention = read_attention(def, !is_cross && !has_bias);
  attention.has_bias = has_bias;
  if ((is_cross || has_bias) && (attention.causal || attention.scores.changes_scores()))
    def.node.fail("has a bias or keys of another length, beside a mask or a rule for its scores",
                  "add the mask to a bias, and leave the rules out");
  def.op.attributes = attention;
}

/// The KV cache of one sequence: keys and values, each [KV heads, capacity, width].
std::vector<SequenceState> key_value_cache(const Graph& graph, const Operator& op,
                                           std::int64_t seq_len) {
  const std::int64_t capacity = cache_capacity(op, seq_len);
  return {ring_of(graph, op, 1, capacity), ring_of(graph, op, 2, capacity)};
}

}  // namespace

const OperatorType kAttentionOperator{
    .define = define_attention,
    .training_flops = attention_training_flops,
    .sequence_state = key_value_cache,
    .shrink = shrink_attention,
    .first_parameter = kSinksInput,
    .ids = std::nullopt,
};

}  // namespace tp_plan
