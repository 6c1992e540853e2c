#include "models/base_weights.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.hpp"
#include "models/graph_reader.hpp"
#include "models/huggingface/quantisation.hpp"

namespace tp_plan {
namespace {

/// The `quantization_config` that each word stands for.
const Json& base_weight_configs() {
  static const Json configs = Json::parse(R"({
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": true},
    "int8": {"quant_method": "bitsandbytes", "load_in_8bit": true},
    "gptq-int4": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "gptq-int8": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "awq-int4": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "bf16": null,
    "fp16": null
  })");
  return configs;
}

}  // namespace

std::vector<std::string> base_weight_names() { return JsonNode(base_weight_configs(), "").keys(); }

Graph with_base_weights(Graph graph, const std::optional<std::string>& name) {
  if (!name) return graph;
  if (!graph.document->contains("config"))
    throw InputError(
        fmt::format("--base-weights: {} is a graph of your own, with no config", graph.name),
        "mark its parameters as \"quantised\" (docs/graph-format.md)");
  Json document = *graph.document;
  requantise(document, base_weight_configs().at(*name));
  Graph stored = read_graph({std::move(document), graph.name + ", in --base-weights"});
  stored.assumptions = std::move(graph.assumptions);
  stored.notes = std::move(graph.notes);
  return stored;
}

}  // namespace tp_plan
