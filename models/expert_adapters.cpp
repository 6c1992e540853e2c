#include "models/expert_adapters.hpp"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kEndOfA = ".lora_a.weight";
constexpr std::string_view kEndOfB = ".lora_b.weight";

std::string without_weight(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

/// The checkpoint's module that holds all of the operator's experts. It is empty if there is none
/// that only one layer has.
std::string experts_module(const Graph& graph, const Operator& op) {
  const std::optional<CheckpointView>& stored =
      graph.tensors[op.inputs[kFirstExpertMatrix]].checkpoint;
  if (!stored) return "";
  const std::string name = without_weight(stored->name);
  const std::size_t end = stored->is_per_expert() ? name.find(".{expert}") : name.rfind('.');
  const std::string module = end == std::string::npos ? "" : name.substr(0, end);
  const bool is_own = module.find("{layer}") != std::string::npos ||
                      (graph.layer_count(op.block) == 1 && stored->layer_stride == 0);
  return is_own ? module : "";
}

/// Declares one A, and a B for each of the matrices from `first` to `last`. A checkpoint has them
/// in PEFT's shapes: A as [experts × rank, in], and all of B as [out, rank × experts].
void add_factor_pair(Json& owner, Json& inputs, const Graph& graph, const Operator& op,
                     std::pair<int, int> matrices, std::int64_t rank) {
  const auto [first, last] = matrices;
  const Dims& dims = graph.tensors[op.inputs[last]].dims;
  const Shape shape = graph.shape_of(dims);
  const std::string module = experts_module(graph, op);
  const char* fused = last > first ? "gate_up_proj" : "up_proj";
  if (last == op.rule.last_matrix) fused = "down_proj";
  const auto declare = [&](int matrix, std::string_view end, Json parameter, Json stored) {
    const std::string name =
        without_weight(graph.tensors[op.inputs[matrix]].name) + std::string(end);
    stored["name"] = fmt::format("{}.{}.lora_{}.weight", module, fused, end == kEndOfA ? 'A' : 'B');
    parameter["adapter"] = true;
    if (!module.empty()) parameter["checkpoint"] = std::move(stored);
    owner["parameters"][name] = std::move(parameter);
    inputs.push_back(name);
  };
  const std::string& experts = graph.dims[dims[0]].name;
  declare(last, kEndOfA,
          {{"dims", Json::array({experts, kLoraRankDim, graph.dims[dims[2]].name})},
           {"std", 1 / std::sqrt(3 * static_cast<double>(shape[2]))}},
          {{"shape", Json::array({shape[0] * rank, shape[2]})}});
  const std::int64_t columns = rank * shape[0];
  for (int matrix = first; matrix <= last; ++matrix) {
    declare(matrix, kEndOfB,
            {{"dims", Json::array({experts, graph.dims[dims[1]].name, kLoraRankDim})},
             {"init", "zeros"}},
            {{"shape", Json::array({(last + 1 - first) * shape[1], columns})},
             {"offset", (matrix - first) * shape[1] * columns},
             {"strides", Json::array({1, columns, shape[0]})}});
  }
}

}  // namespace

bool is_fused_expert_name(const Graph& graph, int tensor, const std::string& pattern) {
  const Tensor& matrix = graph.tensors[tensor];
  if (!matrix.of_experts || matrix.dims.size() != 3) return false;
  const auto is = [&](const std::string& name) {
    return pattern == name || ("." + pattern).ends_with(".experts." + name);
  };
  const Use use = matrix.uses[0];
  const int down = graph.ops[use.op].rule.last_matrix;
  if (use.input >= down) return use.input == down && is("down_proj");
  return is("gate_up_proj") || is(use.input + 1 == down ? "up_proj" : "gate_proj");
}

void add_expert_adapters(Json& owner, const Graph& graph, const Operator& op,
                         const ExpertAdapters& adapters) {
  const int down = op.rule.last_matrix;
  Json inputs = Json::array();
  if (adapters.up)
    add_factor_pair(owner, inputs, graph, op, {kFirstExpertMatrix, down - 1}, adapters.rank);
  if (adapters.down) add_factor_pair(owner, inputs, graph, op, {down, down}, adapters.rank);
  for (Json& node : owner["ops"]) {
    if (node["name"] != graph.tensors[op.output].name) continue;
    for (const Json& input : inputs) node["inputs"].push_back(input);
    if (adapters.up) node["adapts_up"] = true;
    if (adapters.down) node["adapts_down"] = true;
    if (adapters.scale != 1) node["adapter_scale"] = adapters.scale;
  }
}

void remove_expert_adapters(Json& node) {
  if (node.erase("adapts_up") + node.erase("adapts_down") == 0) return;
  node.erase("adapter_scale");
  Json kept = Json::array();
  for (const Json& input : node["inputs"]) {
    const auto& name = input.get_ref<const std::string&>();
    if (!name.ends_with(kEndOfA) && !name.ends_with(kEndOfB)) kept.push_back(input);
  }
  node["inputs"] = std::move(kept);
}

}  // namespace tp_plan
