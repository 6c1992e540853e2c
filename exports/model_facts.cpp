#include "exports/model_facts.hpp"

#include <algorithm>
#include <map>

#include "exports/launch.hpp"
#include "models/fine_tuning.hpp"
#include "models/graph_reader.hpp"
#include "models/huggingface/config_reader.hpp"
#include "models/huggingface/hub.hpp"
#include "models/huggingface/quantisation.hpp"
#include "models/huggingface/settings.hpp"
#include "models/load_model.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/layout.hpp"

namespace tp_plan {
namespace {

constexpr std::string_view kAdapterSuffix = ".lora_b";

RopeKind rope_kind(const Json& scaling) {
  if (scaling.contains("long_divisors")) return RopeKind::LongRope;
  if (scaling.contains("divisors")) return RopeKind::Yarn;
  if (scaling.contains("dynamic")) return RopeKind::Dynamic;
  return scaling.contains("low_frequency_factor") ? RopeKind::Llama3 : RopeKind::Linear;
}

Rope read_rope(const JsonNode& config, const TransformerSpec& spec) {
  Rope rope{.theta = spec.rotation["theta"].get<double>()};
  if (!spec.rotation.contains("scaling")) return rope;
  Settings settings(config);
  rope.kind = rope_kind(spec.rotation["scaling"]);
  rope.stated = settings.get("rope_scaling").value();
  const auto longest = static_cast<double>(spec.max_positions);
  const auto outer = settings.find("original_positions");
  const double original =
      outer ? outer->number(1, 1e12) : rope.stated_or("original_max_position_embeddings", longest);
  rope.original_length = static_cast<std::int64_t>(original);
  rope.factor = rope.stated_or("factor", longest / original);
  return rope;
}

void add_once(std::vector<std::string>& words, const std::string& word) {
  if (std::ranges::count(words, word) == 0) words.push_back(word);
}

void add_module(const std::string& weight, Adapters& adapters) {
  const auto path = split(weight, '.');
  if (path.size() < 2) return;
  const std::string& module = path[path.size() - 2];
  add_once(adapters.modules, module);
  // The parent may be the layer, whose number is left open.
  const bool has_parent = path.size() > 2 && !path[path.size() - 3].starts_with('{');
  add_once(adapters.module_paths, has_parent ? path[path.size() - 3] + "." + module : module);
}

void add_expert_parameters(const Graph& graph, const Operator& op, Adapters& adapters) {
  const auto& experts = op.as<ExpertsAttributes>();
  adapters.rank = graph.shape_of(graph.tensors[op.inputs.back()].dims).back();
  adapters.alpha = experts.adapter_scale * static_cast<double>(adapters.rank);
  const bool is_gated = op.rule.last_matrix > kFirstExpertMatrix + 1;
  if (experts.adapts_up)
    add_once(adapters.expert_parameters, is_gated ? "experts.gate_up_proj" : "experts.up_proj");
  if (experts.adapts_down) add_once(adapters.expert_parameters, "experts.down_proj");
}

std::optional<Adapters> read_adapters(const Graph& graph) {
  std::optional<Adapters> adapters;
  for (const Operator& op : graph.ops) {
    if (op.kind == OpKind::Experts && graph.tensors[op.inputs.back()].is_adapter)
      add_expert_parameters(graph, op, adapters ? *adapters : adapters.emplace());
    const std::string& name = graph.tensors[op.output].name;
    if (op.kind != OpKind::Linear || !name.ends_with(kAdapterSuffix)) continue;
    if (!adapters) adapters.emplace();
    adapters->rank = graph.shape_of(graph.tensors[op.inputs[1]].dims).back();
    adapters->alpha = op.as<GemmAttributes>().scale * static_cast<double>(adapters->rank);
    const std::string adapted = name.substr(0, name.size() - kAdapterSuffix.size());
    add_once(adapters->operators, adapted);
    for (const Operator& other : graph.ops) {
      if (other.block != op.block || graph.tensors[other.output].name != adapted) continue;
      const bool is_head = graph.blocks[op.block].name == "head";
      // A tied head has the embedding's weight, but is a module of its own.
      const bool is_tied = is_head && graph.tensors[other.inputs[1]].block < 0;
      add_module(is_tied ? "lm_head.weight" : graph.checkpoint_view(other.inputs.back()).name,
                 *adapters);
      adapters->adapts_head |= is_head;
    }
  }
  return adapters;
}

std::int64_t adapter_parameters(const Graph& graph) {
  std::int64_t count = 0;
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.is_adapter)
      count += element_count(graph.shape_of(tensor.dims)) * graph.layer_count(tensor.block);
  }
  return count;
}

/// Earlier releases did not copy a block for the layers that are quantised otherwise, so their
/// graphs lack such copies without having been edited.
bool has_same_operators(const Graph& graph, const Graph& pristine) {
  std::map<std::string, Json> expected = base_operators(pristine);
  std::erase_if(expected, [&](const auto& field) {
    const std::string block = field.first.substr(0, field.first.find('.'));
    return is_repacked_copy(block) && std::ranges::count(graph.blocks, block, &Block::name) == 0;
  });
  return base_operators(graph) == expected;
}

}  // namespace

double Rope::stated_or(const char* key, double usual) const {
  const auto found = stated.find(key);
  if (found == stated.end()) return usual;
  const auto value = parse_number(found->is_string() ? found->get<std::string>() : found->dump());
  return value > 0 ? *value : usual;
}

bool Rope::truncates() const { return !stated.contains("truncate") || stated["truncate"] != false; }

bool ModelFacts::has_experts() const {
  return std::ranges::any_of(spec.layers, &LayerKind::has_experts);
}

std::string ModelFacts::activation() const { return spec.activation["function"]; }

std::optional<std::string> known_location(const Graph& graph, bool ignores_quantisation) {
  Json config = (*graph.document)["config"];
  const Json stated = config.value("_name_or_path", Json());
  if (stated.is_string() && !stated.get_ref<const std::string&>().empty())
    return stated.get<std::string>();
  if (ignores_quantisation) config.erase("quantization_config");
  const std::optional<std::string> id = hub_id_of_preset(graph.name);
  const bool is_preset = id && (*load_model_preset(graph.name).document)["config"] == config;
  return is_preset ? id : std::nullopt;
}

ModelFacts model_facts(const Graph& planned) {
  // Only in inference is nothing trained.
  if (mtp_depth(planned) > 0 && trained_parameter_count(planned) == 0)
    throw Obstacle(
        "an engine would also check the drafts of multi-token prediction, and that is not priced");
  const JsonNode document(*planned.document, "the plan's model");
  const auto config = document.find("config");
  if (!config) throw Obstacle("the model is a graph of your own, and not from a config.json");
  const int depth = mtp_depth(planned);
  const Graph graph = read_graph(document);  // without a target's padding of the vocabulary
  const Graph pristine = read_config(*config, graph.name, depth);
  const auto text_model = config->find("text_config");
  const bool has_text_type = text_model && text_model->has("model_type");
  ModelFacts facts{
      .spec = read_spec(*config),
      .type = (has_text_type ? *text_model : *config)["model_type"].word(),
      .outer_type = (*config)["model_type"].word(),
      .location = known_location(graph).value_or(graph.name),
      .is_multimodal = config->has("vision_config"),
      .is_quantised = config->has("quantization_config"),
      .has_own_code = config->has("auto_map"),
      .parameters = parameter_count(depth > 0 ? read_config(*config, graph.name) : pristine),
      .adapters = read_adapters(graph)};
  if (parameter_count(graph) - adapter_parameters(graph) != parameter_count(pristine) ||
      total_layers(graph) != total_layers(pristine) || !has_same_operators(graph, pristine))
    throw Obstacle("the model's graph has been edited, and its config.json no longer describes it");
  facts.spec.mtp_depth = depth;
  if (facts.spec.rotation.is_object()) facts.rope = read_rope(*config, facts.spec);
  for (const char* key : {"router_aux_loss_coef", "aux_loss_alpha"}) {
    const Json stated = (has_text_type ? *text_model : *config).value().value(key, Json());
    if (stated.is_number()) facts.balancing_weight = stated.get<double>();
  }
  facts.is_quantised =
      facts.is_quantised || std::ranges::any_of(graph.tensors, [](const Tensor& tensor) {
        return tensor.quantised.has_value();
      });
  facts.is_partly_frozen =
      !facts.adapters && trained_parameter_count(graph) < trained_parameter_count(pristine);
  return facts;
}

}  // namespace tp_plan
