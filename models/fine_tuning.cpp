#include "models/fine_tuning.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/arithmetic.hpp"
#include "models/expert_adapters.hpp"
#include "models/graph_reader.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kAllOperators = "all";
constexpr std::string_view kUsualOperators = "all-linear";  // as PEFT calls them

/// The object of the document that lists a block's parameters, or the shared ones.
Json& owner_of(Json& document, const Graph& graph, int block) {
  return block < 0 || !document.contains("blocks") ? document
                                                   : document["blocks"][graph.blocks[block].name];
}

/// Whether a pattern names the tensor. A weight also matches without its ".weight", and by the name
/// of its module in the checkpoint.
bool answers_to(const Graph& graph, int tensor, const std::string& pattern) {
  const std::optional<CheckpointView>& stored = graph.tensors[tensor].checkpoint;
  return graph.is_called(tensor, pattern) || graph.is_called(tensor, pattern + ".weight") ||
         is_fused_expert_name(graph, tensor, pattern) ||
         (stored && ("." + stored->name).find("." + pattern + ".") != std::string::npos);
}

/// The `candidates` that any pattern names. `stands_for` maps a candidate to a second tensor whose
/// name also selects it, such as an operator's weight.
template <class StandsFor>
std::set<int> named_by(const std::vector<std::string>& patterns, const std::string& flag,
                       const Graph& graph, const std::vector<int>& candidates,
                       const StandsFor& stands_for) {
  std::set<int> named;
  for (const std::string& pattern : patterns) {
    std::vector<std::string> names;
    bool matched = false;
    for (const int candidate : candidates) {
      names.push_back(graph.full_name(candidate));
      const int block = graph.tensors[candidate].block;
      if ((block < 0 || graph.blocks[block].name != pattern) &&
          !answers_to(graph, candidate, pattern) &&
          !answers_to(graph, stands_for(candidate), pattern))
        continue;
      named.insert(candidate);
      matched = true;
    }
    if (!matched)
      throw InputError(fmt::format("{} {}: names nothing that it applies to", flag, pattern),
                       suggest(pattern, names));
  }
  return named;
}

std::set<int> parameters_to_freeze(const Graph& graph, const FineTuning& tuning) {
  std::vector<int> all;
  for (int index = 0; index < length(graph.tensors); ++index) {
    if (graph.tensors[index].role == TensorRole::Parameter) all.push_back(index);
  }
  std::set<int> named = named_by(tuning.frozen, "--freeze", graph, all, [&](int parameter) {
    return graph.ops[graph.tensors[parameter].uses[0].op].output;
  });
  if (tuning.lora_rank) return {all.begin(), all.end()};
  if (named.size() == all.size())
    throw InputError("--freeze: leaves nothing to train", "freeze less, or add --lora-rank");
  return named;
}

/// What gets LoRA adapters: the outputs of linear operators, and matrices of routed experts.
std::set<int> tensors_to_adapt(const Graph& graph, const FineTuning& tuning) {
  std::vector<int> candidates;
  std::set<int> usual;
  std::set<int> routed;
  for (const Operator& op : graph.ops) {
    if (op.kind == OpKind::Experts)
      routed.insert(op.inputs.begin() + kFirstExpertMatrix,
                    op.inputs.begin() + op.rule.last_matrix + 1);
    if (op.kind != OpKind::Linear) continue;
    candidates.push_back(op.output);
    if (!graph.is_router(op) && (graph.blocks.size() == 1 || op.block != graph.loss().block))
      usual.insert(op.output);
  }
  candidates.insert(candidates.end(), routed.begin(), routed.end());
  std::vector<std::string> patterns = tuning.lora_on;
  const bool takes_all = std::erase(patterns, kAllOperators) > 0;
  const bool takes_usual = std::erase(patterns, kUsualOperators) > 0;
  std::set<int> named = named_by(patterns, "--lora-on", graph, candidates, [&](int tensor) {
    return routed.contains(tensor)
               ? graph.ops[graph.tensors[tensor].uses[0].op].output
               : std::ranges::find(graph.ops, tensor, &Operator::output)->inputs[1];
  });
  if (takes_all) named.merge(routed);
  if (takes_all || takes_usual || patterns.empty()) named.merge(usual);
  if (named.empty())
    throw InputError("--lora-rank: the model has no linear operator to adapt",
                     graph.has_experts() ? "add --lora-on experts" : "use --freeze instead");
  return named;
}

void adapt_experts(Json& document, const Graph& graph, const Operator& op,
                   const std::set<int>& adapted, const FineTuning& tuning) {
  const int rank = tuning.lora_rank.value();
  ExpertAdapters adapters{.rank = rank, .scale = tuning.lora_alpha.value_or(rank) / rank};
  for (int matrix = kFirstExpertMatrix; matrix <= op.rule.last_matrix; ++matrix) {
    if (adapted.contains(op.inputs[matrix]))
      (matrix == op.rule.last_matrix ? adapters.down : adapters.up) = true;
  }
  if (adapters.up || adapters.down)
    add_expert_adapters(owner_of(document, graph, op.block), graph, op, adapters);
}

/// Whether two linear operators are parts of one module, such as a fused q, k and v.
bool are_one_module(const Graph& graph, const Operator& one, const Operator& other) {
  return one.block == other.block && one.inputs[0] == other.inputs[0] &&
         one.as<GemmAttributes>().scale == other.as<GemmAttributes>().scale &&
         graph.checkpoint_view(one.inputs[1]).name == graph.checkpoint_view(other.inputs[1]).name;
}

/// The checkpoint name of an adapter's module, as PEFT calls it. The operator's name is appended if
/// its weight is part of a fused tensor.
std::string adapter_stem(const Graph& graph, const Operator& op) {
  const CheckpointView view = graph.checkpoint_view(op.inputs[1]);
  const std::string stem =
      view.name.ends_with(".weight") ? view.name.substr(0, view.name.rfind('.')) : view.name;
  const Tensor& weight = graph.tensors[op.inputs[1]];
  const bool is_own =
      element_count(view.stored_shape) == element_count(graph.shape_of(weight.dims)) &&
      weight.uses.size() == 1;
  // Layers of several blocks may each own a slice of one stored tensor.
  const bool has_layer = (graph.layer_count(op.block) == 1 && view.layer_stride == 0) ||
                         stem.find("{layer}") != std::string::npos;
  return stem + (is_own ? "" : "." + graph.tensors[op.output].name) + (has_layer ? "" : ".{layer}");
}

/// Adds a LoRA adapter: operators that read y = W·x now read y + alpha/rank · B·A·x. B starts at
/// zero. As in PEFT, the parts of one module share the A of the `first` of them.
void add_adapter(Json& document, const Graph& graph, const Operator& op, const Operator& first,
                 const FineTuning& tuning) {
  const std::string& name = graph.tensors[op.output].name;
  const std::string& of_a = graph.tensors[first.output].name;
  const Dims& weight = graph.tensors[op.inputs[1]].dims;
  const auto features = static_cast<int>(std::ranges::count_if(
      op.rule.inputs[1], [&](int factor) { return op.rule.output.contains(factor); }));
  const Dims out = weight.slice(0, features);
  const Dims in = weight.slice(features, weight.size());
  const auto names_of_dims = [&](const Dims& dims) {
    Json names = Json::array();
    for (const int dim : dims) names.push_back(graph.dims[dim].name);
    return names;
  };
  Json a_dims = names_of_dims(in);
  a_dims.insert(a_dims.begin(), kLoraRankDim);
  Json b_dims = names_of_dims(out);
  b_dims.push_back(kLoraRankDim);
  const std::int64_t depth = element_count(graph.shape_of(in));
  const std::string stem = adapter_stem(graph, op);
  const std::int64_t rank = tuning.lora_rank.value();

  Json& owner = owner_of(document, graph, op.block);
  if (name == of_a)
    owner["parameters"][name + ".lora_a.weight"] = {
        {"dims", a_dims},
        {"std", 1 / std::sqrt(3 * static_cast<double>(depth))},
        {"adapter", true},
        {"checkpoint", {{"name", stem + ".lora_A.weight"}, {"shape", Json::array({rank, depth})}}}};
  owner["parameters"][name + ".lora_b.weight"] = {
      {"dims", b_dims},
      {"init", "zeros"},
      {"adapter", true},
      {"checkpoint",
       {{"name", stem + ".lora_B.weight"},
        {"shape", Json::array({element_count(graph.shape_of(out)), rank})}}}};

  Json ops = Json::array();
  for (Json node : owner["ops"]) {
    std::ranges::replace(node["inputs"], Json(name), Json(name + ".adapted"));
    ops.push_back(node);
    if (node["name"] != name) continue;
    ops.back().erase("dropout");
    const auto add = [&](const std::string& suffix, const char* kind, const Json& input,
                         const std::string& second) {
      ops.push_back(
          {{"name", name + suffix}, {"op", kind}, {"inputs", Json::array({input, second})}});
    };
    if (name == of_a) {
      add(".lora_a", "linear", node["inputs"][0], name + ".lora_a.weight");
      // The model scales what the whole module returns, so the adapter's part too.
      if (node.contains("scale")) ops.back()["scale"] = node["scale"];
    }
    add(".lora_b", "linear", of_a + ".lora_a", name + ".lora_b.weight");
    if (tuning.lora_alpha) ops.back()["scale"] = *tuning.lora_alpha / static_cast<double>(rank);
    add(".adapted", "add", name, name + ".lora_b");
    if (node.contains("dropout")) ops.back()["dropout"] = node["dropout"];
  }
  owner["ops"] = std::move(ops);
}

}  // namespace

Graph fine_tuned(const Graph& graph, const FineTuning& tuning, const std::string& source) {
  if (!tuning.lora_rank && (tuning.lora_alpha || !tuning.lora_on.empty()))
    throw InputError("--lora-alpha and --lora-on describe adapters, but none are asked for",
                     "add --lora-rank");
  if (!tuning.lora_rank && tuning.frozen.empty()) return graph;
  Json document = *graph.document;
  for (const int index : parameters_to_freeze(graph, tuning)) {
    const Tensor& parameter = graph.tensors[index];
    owner_of(document, graph, parameter.block)["parameters"][parameter.name]["frozen"] = true;
  }
  if (tuning.lora_rank) {
    if (document["dims"].contains(kLoraRankDim))
      throw InputError(fmt::format("--lora-rank: {} has adapters already", source),
                       "leave the flag out");
    document["dims"][kLoraRankDim] = *tuning.lora_rank;
    const std::set<int> adapted = tensors_to_adapt(graph, tuning);
    for (const Operator& op : graph.ops) {
      const auto shares_a = [&](const Operator& other) {
        return adapted.contains(other.output) && are_one_module(graph, op, other);
      };
      if (adapted.contains(op.output))
        add_adapter(document, graph, op, *std::ranges::find_if(graph.ops, shares_a), tuning);
      if (op.kind == OpKind::Experts) adapt_experts(document, graph, op, adapted, tuning);
    }
  }
  Graph tuned = read_graph({std::move(document), source + ", as it is fine-tuned"});
  tuned.assumptions = graph.assumptions;
  tuned.notes = graph.notes;
  return tuned;
}

std::map<std::string, Json> base_operators(const Graph& graph) {
  Json document = *graph.document;
  std::map<std::string, Json> fields;
  for (int block = 0; block < length(graph.blocks); ++block) {
    for (Json& node : owner_of(document, graph, block)["ops"]) {
      const std::string name = graph.blocks[block].name + "." + node["name"].get<std::string>();
      if (name.ends_with(".lora_a") || name.ends_with(".lora_b")) continue;
      remove_expert_adapters(node);
      for (Json& input : node["inputs"])
        input = replace_all(input.get<std::string>(), ".adapted", "");
      // The sum with an adapter takes over the dropout of the operator that it adapts.
      const std::string base = replace_all(name, ".adapted", "");
      const Json leaves = node.flatten();
      for (const auto& [field, value] : leaves.items()) {
        if (base == name || field == "/dropout") fields[base + field] = value;
      }
    }
  }
  return fields;
}

}  // namespace tp_plan
