#include "support/catalogue.hpp"

#include <fmt/format.h>

#include "planner/search/strategies/choices.hpp"

namespace tp_plan::testing {
namespace {

Graph graph_of(const Case& tested, const CaseSizes& sizes) {
  std::string inputs = tested.inputs;
  std::string parameters = tested.parameters;
  std::string ops;
  if (!tested.made.empty())
    inputs += fmt::format(R"(, "x": {{"dims": [{}, "in"]}})", tested.tokens);
  for (const auto& [name, dims] : tested.made) {
    parameters += fmt::format(R"(, "{0}.w": {{"dims": [{1}, "in"]}}, "{0}.b": {{"dims": [{1}]}})",
                              name, dims);
    ops += fmt::format(R"({{"name": "{0}", "op": "linear", "inputs": ["x", "{0}.w", "{0}.b"]}}, )",
                       name);
  }
  return graph_from(fmt::format(
      R"({{"dims": {{"in": 7, "wide": {}, "heads": {}, "group": 3, "size": {}, "key": {}, "one": 1, "two": 2, "mix": 8, "six": 6, "five": 5}}, "inputs": {{{}}}, "parameters": {{{}}}, "ops": [{} {{"name": "y", "op": {}}}{}]}})",
      sizes.wide, sizes.heads, sizes.size, 2 * sizes.size, inputs.substr(1), parameters.substr(1),
      ops, tested.op, tested.others));
}

std::vector<Strategy> strategies_of(const HandPlan& hand, int op) {
  const Rule& rule = hand.plan.graph.ops[op].rule;
  return all_shardings(hand.plan, factor_dims(rule), legal_placements(rule));
}

/// The operators that read earlier tokens, other than dense attention.
std::vector<Case> sequence_cases() {
  const std::string tokens = R"("seq", "batch")";
  const std::string grouped = R"("heads", "group", "size")";
  const std::string heads = R"("heads", "size")";
  const std::string size = R"("size")";
  const std::string of_heads =
      R"(, "r": {"dims": ["heads", "group"]}, "s": {"dims": ["heads", "group"]})";
  const auto indexer = [](const std::string& name, const std::string& rest) {
    return fmt::format(R"(, {{"name": "{}", "op": "indexer", {}}})", name, rest);
  };
  return {
      {R"("short_convolution", "inputs": ["a", "w", "c"], "silu": true)",
       {{"a", heads}},
       R"(, "w": {"dims": ["heads", "size", "group"]}, "c": {"dims": ["heads", "size"]})"},
      {R"("short_convolution", "inputs": ["a", "w"])",
       {{"a", R"("wide")"}},
       R"(, "w": {"dims": ["wide", "in"]})"},
      {R"("recurrence", "inputs": ["a", "b", "d", "e", "r", "s", "f"], "rule": "delta")",
       {{"a", heads},
        {"b", heads},
        {"d", R"("heads", "group", "two")"},
        {"e", R"("heads", "group")"},
        {"f", R"("heads", "group")"}},
       of_heads},
      {R"("recurrence", "inputs": ["a", "b", "d", "e", "r", "s", "f"], "rule": "delta", "lower_bound": -0.5)",
       {{"a", heads},
        {"b", heads},
        {"d", R"("heads", "group")"},
        {"e", heads},
        {"f", R"("heads")"}},
       R"(, "r": {"dims": ["heads"]}, "s": {"dims": ["heads", "size"]})"},
      {R"("recurrence", "inputs": ["a", "b", "d", "e", "r", "s", "f"], "rule": "mamba2", "least_step": 0.001)",
       {{"a", heads},
        {"b", heads},
        {"d", R"("heads", "group", "two")"},
        {"e", R"("heads", "group")"}},
       of_heads + R"(, "f": {"dims": ["heads", "group"]})"},
      {R"("pool", "inputs": ["a", "b", "c"])",
       {{"a", size}, {"b", size}},
       R"(, "c": {"dims": ["group", "size"]})"},
      {R"("pool", "inputs": ["a", "b", "c"])",
       {{"a", R"("two", "size")"}, {"b", R"("two", "size")"}},
       R"(, "c": {"dims": ["group", "two", "size"]})"},
      {R"("indexer", "inputs": ["i", "j"], "choices": "two", "block": 2, "local_blocks": 1)",
       {{"a", grouped}, {"e", heads}, {"d", R"("heads", "in")"}, {"i", heads}, {"j", size}},
       "",
       "",
       tokens,
       R"(, {"name": "z", "op": "sparse_attention", "inputs": ["a", "e", "d", "y"], "block": 2})"},
      {R"("sparse_attention", "inputs": ["a", "b", "d", "c"], "block": 2)",
       {{"a", grouped}, {"b", heads}, {"d", heads}, {"i", heads}, {"j", size}},
       "",
       "",
       tokens,
       indexer("c", R"("inputs": ["i", "j"], "choices": "two", "block": 2)")},
      {R"("latent_attention", "inputs": ["a", "l", "e", "k", "v", "c"])",
       {{"a", R"("heads", "key")"},
        {"l", R"("group")"},
        {"e", size},
        {"i", R"("in", "size")"},
        {"j", size},
        {"w", R"("in")"}},
       R"(, "k": {"dims": ["heads", "size", "group"]}, "v": {"dims": ["heads", "size", "group"]})",
       "",
       tokens,
       indexer("c", R"("inputs": ["i", "j", "w"], "choices": "group")")},
      {R"("compressed_attention", "inputs": ["a", "k", "s"], "window": 3)",
       {{"a", heads}, {"k", size}},
       R"(, "s": {"dims": ["heads"]})"},
      {R"("compressed_attention", "inputs": ["a", "k", "s", "e"], "window": 3, "ratio": 3)",
       {{"a", heads}, {"k", size}, {"e", size}},
       R"(, "s": {"dims": ["heads"]})"},
      {R"("compressed_attention", "inputs": ["a", "k", "s", "e", "c"], "window": 2, "ratio": 2)",
       {{"a", grouped},
        {"k", size},
        {"e", size},
        {"i", R"("in", "size")"},
        {"j", size},
        {"w", R"("in")"}},
       R"(, "s": {"dims": ["heads", "group"]})",
       "",
       tokens,
       indexer("c", R"("inputs": ["i", "j", "w"], "choices": "two", "ratio": 2)")},
  };
}

/// Products, hyper-connections, and what some models add to norms, activations and routers.
std::vector<Case> token_cases() {
  const std::string streams = R"("two", "wide")";
  const std::string wide = R"("wide")";
  const std::string mix = R"("mix")";
  return {
      {R"("multiply", "inputs": ["a", "b", "w"], "equation": "sbhd,sbh,o->sbhd", "scale": 0.5)",
       {{"a", R"("heads", "size")"}, {"b", R"("heads")"}},
       R"(, "w": {"dims": ["one"]})"},
      {R"("multiply", "inputs": ["a", "w"], "equation": "sbhw,g->gsbh")",
       {{"a", R"("heads", "wide")"}},
       R"(, "w": {"dims": ["group"]})"},
      {R"("linear", "inputs": ["a", "w"], "whole": true)",
       {{"a", wide}},
       R"(, "w": {"dims": ["heads", "wide"]})"},
      {R"("group_norm", "inputs": ["a", "w"], "over": 2)",
       {{"a", R"("group", "heads", "size")"}},
       R"(, "w": {"dims": ["group", "heads", "size"]})"},
      {R"("activation", "inputs": ["a", "b"], "function": "situ", "limit": 2, "up_limit": 1)",
       {{"a", wide}, {"b", wide}}},
      {R"("stream_weights", "inputs": ["a", "w", "c", "s"], "rounds": 3, "floor": 0.01)",
       {{"a", streams}},
       R"(, "w": {"dims": ["mix", "two", "wide"]}, "c": {"dims": ["mix"]}, "s": {"dims": ["group"]})"},
      {R"("stream_weights", "inputs": ["a", "w", "c", "s"])",
       {{"a", streams}},
       R"(, "w": {"dims": ["two", "two", "wide"]}, "c": {"dims": ["two"]}, "s": {"dims": ["one"]})"},
      {R"("read_streams", "inputs": ["a", "b"])", {{"a", streams}, {"b", mix}}},
      {R"("write_streams", "inputs": ["a", "b", "d"])", {{"a", streams}, {"b", mix}, {"d", wide}}},
      {R"("attention_residual", "inputs": ["w", "c", "a", "b", "d"])",
       {{"a", wide}, {"b", wide}, {"d", wide}},
       R"(, "w": {"dims": ["wide"]}, "c": {"dims": ["wide"]})"},
      {R"("token_routing", "inputs": ["r", "t", "w"])",
       {{"r", R"("in")"}},
       R"(, "w": {"dims": ["wide", "group", "two"], "constant": true})",
       R"(, "t": {"kind": "tokens", "dims": ["seq", "batch"]})",
       R"("seq", "batch")",
       R"(, {"name": "z", "op": "activation", "inputs": ["y"], "function": "sigmoid"})"},
      {R"("experts", "inputs": ["a", "r", "u", "d", "s"], "function": "gelu", "top_k": 2, "scoring": "sqrt_softplus", "expert_scales": true)",
       {{"a", wide}, {"r", R"("group")"}},
       R"(, "u": {"dims": ["group", "in", "wide"]}, "d": {"dims": ["group", "wide", "in"]}, "s": {"dims": ["group"]})"},
      {R"("cross_entropy", "inputs": ["b", "u"], "weight": 0.3)",
       {{"a", wide}, {"b", wide}},
       "",
       R"(, "t": {"kind": "next_tokens", "dims": ["seq", "batch"]}, "u": {"kind": "next_tokens", "dims": ["seq", "batch"], "ahead": 1})",
       R"("seq", "batch")",
       R"(, {"name": "z", "op": "cross_entropy", "inputs": ["a", "t"]})"},
  };
}

/// What traced modules need: functions of any tensors, windows, and attention to other tokens.
std::vector<Case> tensor_cases() {
  const std::string wide = R"("wide")";
  const std::string heads = R"("heads", "size")";
  const std::string grid =
      R"("grid": [{"size": 2, "count": 1, "taps": 2, "start": -1, "step": 2}, {"size": 4, "count": 3, "taps": 3, "start": -1, "step": 2}])";
  const std::string memory = R"(, "m": {"dims": ["five", "batch", "in"]})";
  const std::string of_memory =
      R"(, "k.w": {"dims": ["heads", "size", "in"]}, "v.w": {"dims": ["heads", "size", "in"]})";
  const std::string keys_and_values =
      R"(, {"name": "k", "op": "linear", "inputs": ["m", "k.w"]}, {"name": "v", "op": "linear", "inputs": ["m", "v.w"]})";
  const std::string tokens = R"("seq", "batch")";
  return {
      {R"("elementwise", "inputs": ["a", "w"], "function": "multiply", "equation": "sbw,o->sbgw", "dims": ["seq", "batch", "group", "wide"])",
       {{"a", wide}},
       R"(, "w": {"dims": ["one"]})"},
      {R"("reduce", "inputs": ["a"], "function": "mean", "equation": "sbhd->sbd")", {{"a", heads}}},
      {R"("softmax", "inputs": ["a"], "over": ["heads"], "log": true)", {{"a", heads}}},
      {R"("normalise", "inputs": ["a"], "over": ["group", "size"], "epsilon": 0.1)",
       {{"a", R"("group", "heads", "size")"}}},
      {R"("slice", "inputs": ["a"], "from": ["wide"], "to": ["two", "group"], "start": 9, "step": -2, "fill": 0.5)",
       {{"a", R"("wide", "heads")"}}},
      {R"("unfold", "inputs": ["a"], "from": ["mix"], "to": ["group"], "window": ["six"], )" + grid,
       {{"a", R"("mix", "heads")"}}},
      {R"("fold", "inputs": ["a"], "from": ["group"], "to": ["mix"], )" + grid,
       {{"a", R"("group", "heads", "six")"}}},
      {R"("concat", "inputs": ["a", "b"], "dims": ["seq", "batch", "mix", "heads"], "along": ["mix"])",
       {{"a", R"("two", "heads")"}, {"b", R"("two", "group", "heads")"}}},
      {R"("table_rotary", "inputs": ["a", "c", "s"], "equation": "sbhd,sd,sd->sbhd")",
       {{"a", heads}},
       "",
       R"(, "c": {"dims": ["seq", "size"]}, "s": {"dims": ["seq", "size"]})"},
      {R"("attention", "inputs": ["a", "k", "v"])",
       {{"a", heads}},
       of_memory,
       memory,
       tokens,
       keys_and_values},
      {R"("attention", "inputs": ["a", "k", "v", "w"], "bias": "kh", "dropout": 0.2)",
       {{"a", R"("heads", "group", "size")"}},
       of_memory + R"(, "w": {"dims": ["five", "heads"]})",
       memory,
       tokens,
       keys_and_values},
      {R"("mean", "inputs": ["a"], "weight": 0.3)",
       {{"a", wide}, {"b", wide}},
       "",
       "",
       tokens,
       R"(, {"name": "z", "op": "mean_square", "inputs": ["b"]})"},
  };
}

std::vector<Case> basic_cases() {
  const std::string positions = R"(, "p": {"kind": "positions", "dims": ["seq"]})";
  const std::string grouped = R"("heads", "group", "size")";
  const std::string heads = R"("heads", "size")";
  const std::string wide = R"("wide")";
  const std::string gain = R"(, "w": {"dims": ["wide"]})";
  const std::string bias = R"(, "c": {"dims": ["wide"]})";
  const std::string expert_matrices =
      R"(, "u": {"dims": ["group", "in", "wide"]}, "d": {"dims": ["group", "wide", "in"]})";
  const std::string batch_first = R"("batch", "seq")";
  std::vector<Case> cases = {
      {R"("linear", "inputs": ["a", "w", "c"])",
       {{"a", heads}},
       R"(, "w": {"dims": ["wide", "heads", "size"]})" + bias},
      {R"("linear", "inputs": ["a", "w"])", {{"a", wide}}, R"(, "w": {"dims": ["wide", "wide"]})"},
      {R"("matmul", "inputs": ["a", "w"], "equation": "sbi,io->sbo")",
       {{"a", wide}},
       R"(, "w": {"dims": ["wide", "heads"]})"},
      {R"("matmul", "inputs": ["a", "b"], "equation": "sbhd,tbhd->bhst")",
       {{"a", heads}, {"b", heads}}},
      {R"("matmul", "inputs": ["a", "a"], "equation": "bsi,bso->obi")",
       {{"a", wide}},
       "",
       "",
       batch_first},
      {R"("add", "inputs": ["a", "b"])", {{"a", wide}, {"b", wide}}},
      {R"("share", "inputs": ["a"])", {{"a", wide}}},
      {R"("add", "inputs": ["a", "a"])", {{"a", wide}}},
      {R"("add", "inputs": ["w", "a"])", {{"a", heads}}, R"(, "w": {"dims": ["heads"]})"},
      {R"("add", "inputs": ["a", "c"])", {{"a", wide}}, bias},
      {R"("attention", "inputs": ["a", "b", "d"])", {{"a", grouped}, {"b", heads}, {"d", heads}}},
      {R"("attention", "inputs": ["a", "a", "a"], "causal": false, "scale": 0.4)",
       {{"a", heads}},
       "",
       "",
       batch_first},
      {R"("attention", "inputs": ["a", "e", "d", "s"], "window": 5, "soft_cap": 2, "alibi": 1)",
       {{"a", grouped}, {"e", heads}, {"d", R"("heads", "in")"}},
       R"(, "s": {"dims": ["heads", "group"]})"},
      {R"("latent_attention", "inputs": ["a", "l", "e", "k", "v"])",
       {{"a", R"("heads", "key")"}, {"l", R"("group")"}, {"e", R"("size")"}},
       R"(, "k": {"dims": ["heads", "size", "group"]}, "v": {"dims": ["heads", "size", "group"]})"},
      {R"("embedding", "inputs": ["t", "w"])",
       {},
       R"(, "w": {"dims": ["wide", "heads", "size"]})",
       R"(, "t": {"kind": "tokens", "dims": ["seq", "batch"]})"},
      {R"("embedding", "inputs": ["t", "w"])",
       {},
       R"(, "w": {"dims": ["wide", "size"]})",
       R"(, "t": {"kind": "labels", "dims": ["batch"]})"},
      {R"("layer_norm", "inputs": ["a", "w", "c"])", {{"a", wide}}, gain + bias},
      {R"("rms_norm", "inputs": ["a", "w"])", {{"a", R"("heads", "wide")"}}, gain},
      {R"("rotary", "inputs": ["a", "p"], "theta": 20)", {{"a", grouped}}, "", positions},
      {R"("rotary", "inputs": ["a", "p"], "features": 2, "interleaved": true)",
       {{"a", heads}},
       "",
       positions,
       batch_first},
      {R"("activation", "inputs": ["a", "b"], "function": "silu")", {{"a", wide}, {"b", wide}}},
      {R"("activation", "inputs": ["a", "a"], "function": "sigmoid")", {{"a", wide}}},
      {R"("activation", "inputs": ["a"], "function": "relu")", {{"a", wide}}},
      {R"("activation", "inputs": ["a"], "function": "gelu")", {{"a", wide}}},
      {R"("activation", "inputs": ["a"], "function": "gelu_tanh")", {{"a", wide}}},
      {R"("activation", "inputs": ["a"], "function": "tanh")", {{"a", wide}}},
      {R"("experts", "inputs": ["a", "r", "g", "u", "d"], "function": "silu", "top_k": 1, "normalised": false)",
       {{"a", wide}, {"r", R"("group")"}},
       R"(, "g": {"dims": ["group", "in", "wide"]})" + expert_matrices},
      {R"("experts", "inputs": ["a", "r", "u", "d"], "function": "gelu", "top_k": 2)",
       {{"a", wide}, {"r", R"("group")"}},
       expert_matrices,
       "",
       batch_first},
      {R"("cross_entropy", "inputs": ["a", "t"])",
       {{"a", wide}},
       "",
       R"(, "t": {"kind": "next_tokens", "dims": ["seq", "batch"]})"},
      {R"("mean_square", "inputs": ["a"])", {{"a", wide}}},
  };
  return cases;
}

Case adapted_experts() {
  return {
      R"("experts", "inputs": ["a", "r", "g", "u", "d", "ua", "gb", "ub", "da", "db"], "function": "silu", "top_k": 2, "adapts_up": true, "adapts_down": true, "adapter_scale": 0.6)",
      {{"a", R"("wide")"}, {"r", R"("group")"}},
      R"(, "g": {"dims": ["group", "in", "wide"], "frozen": true}, "u": {"dims": ["group", "in", "wide"], "frozen": true}, "d": {"dims": ["group", "wide", "in"]},
         "ua": {"dims": ["group", "heads", "wide"]}, "gb": {"dims": ["group", "in", "heads"]}, "ub": {"dims": ["group", "in", "heads"]},
         "da": {"dims": ["group", "heads", "in"]}, "db": {"dims": ["group", "wide", "heads"]})"};
}

}  // namespace

const std::vector<Case>& catalogue() {
  static const std::vector<Case> cases = [] {
    std::vector<Case> all = basic_cases();
    for (const std::vector<Case>& more : {token_cases(), sequence_cases(), tensor_cases()})
      all.insert(all.end(), more.begin(), more.end());
    all.push_back(adapted_experts());
    return all;
  }();
  return cases;
}

HandPlan plan_of(const Case& tested, const Layout& layout, const CaseSizes& sizes) {
  HandPlan hand(graph_of(tested, sizes), layout, 7 * layout.micro_batches, sizes.seq_len);
  for (const auto& [name, dims] : tested.made) hand.split(name, Words(layout.tp_axes.size(), "in"));
  return hand;
}

void for_each_strategy(HandPlan hand, const PlanVisitor& visit) {
  const int op = hand.op_called("y");
  const Graph& graph = hand.plan.graph;
  for (const Strategy& strategy : strategies_of(hand, op)) {
    INFO("as ", describe(strategy, graph.factor_labels(graph.ops[op]), hand.plan.layout.mesh()));
    visit(hand.split(op, strategy).plan);
  }
}

void for_each_reshard(const PlanVisitor& visit) {
  // The sum's strategies give every sharding but `single`, which its home adds in both directions.
  const Graph graph = graph_from(R"({"dims": {"in": 7, "wide": 12},
      "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
      "parameters": {"u": {"dims": ["wide", "in"]}, "v": {"dims": ["wide", "in"]}},
      "ops": [{"name": "a", "op": "linear", "inputs": ["x", "u"]},
              {"name": "b", "op": "linear", "inputs": ["x", "v"]},
              {"name": "sum", "op": "add", "inputs": ["a", "b"]},
              {"name": "y", "op": "add", "inputs": ["sum", "a"]}]})");

  struct Sizes {
    Layout layout;
    int batch;
    int seq_len;
  };
  // Even sizes take the routes that need no packing.
  for (const auto& [layout, batch, seq_len] :
       {Sizes{{2, {3}, 1}, 7, 5}, Sizes{{1, {2, 2}, 1}, 5, 7}, Sizes{{1, {2, 2}, 1}, 2, 4},
        Sizes{{1, {3, 2}, 1}, 1, 7}}) {
    HandPlan hand(graph, layout, batch, seq_len);
    hand.split("a", Words(layout.tp_axes.size(), "in"))
        .split("b", Words(layout.tp_axes.size(), "in"));
    const int sum = hand.tensor_called("sum");
    const Tensor& tensor = graph.tensors[sum];
    for (const Strategy& strategy : strategies_of(hand, hand.op_called("sum"))) {
      for (const Sharding& home :
           all_shardings(hand.plan, tensor.dims, legal_tensor_placements(tensor))) {
        INFO(describe(strategy, graph.labels(tensor.dims), layout.mesh()), " and ",
             describe(home, graph.labels(tensor.dims), layout.mesh()));
        hand.split(hand.op_called("sum"), strategy)
            .split(hand.op_called("y"), strategy)
            .shard(sum, home);
        visit(hand.plan);
      }
    }
  }
}

}  // namespace tp_plan::testing
