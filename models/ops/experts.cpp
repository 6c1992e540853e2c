#include <algorithm>

#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

RouteOptions read_routing(const Definition& def, std::int64_t experts) {
  RouteOptions routing;
  def.read_flag("normalised", routing.normalised);
  def.read_number("scale", routing.scale, 1e-6, 1e6);
  if (const auto scoring = def.node.find("scoring")) routing.scoring = scoring->choice<Scoring>();
  def.read_number("groups", routing.groups, 1, kMaxExpertGroups);
  if (experts % routing.groups != 0)
    def.node["groups"].fail(fmt::format("does not divide the {} experts", experts),
                            "give groups of one size");
  const std::int64_t in_group = experts / routing.groups;
  routing.top_groups = routing.groups;
  def.read_number("top_groups", routing.top_groups, 1, routing.groups);
  def.read_number("group_leaders", routing.group_leaders, 1, static_cast<double>(in_group));
  routing.top_k = static_cast<int>(def.node["top_k"].integer(1, in_group * routing.top_groups));
  return routing;
}

void read_adapters(const Definition& def, ExpertsAttributes& attributes) {
  def.read_flag("adapts_up", attributes.adapts_up);
  def.read_flag("adapts_down", attributes.adapts_down);
  def.read_number("adapter_scale", attributes.adapter_scale, 1e-9, 1e9);
  if (def.node.has("adapter_scale") && !attributes.adapts_up && !attributes.adapts_down)
    def.node["adapter_scale"].fail("has no meaning without adapters", "remove it");
}

/// `up` has the factors of the up matrix: experts, inner and outer features.
void add_adapter_factors(const Definition& def, const ExpertInputs& places, const Dims& up) {
  if (!def.has_input(places.end_of_base)) return;
  const Dims& first = def.input(places.end_of_base).dims;
  def.require(first.size() == 3, places.end_of_base, "it must be [experts, rank, features]");
  const int rank = def.add_factors({first[1]}, FactorKind::Unsplittable)[0];
  std::vector<Dims>& inputs = def.rule.inputs;
  if (places.up_adapter >= 0) {
    inputs.push_back({up[0], rank, up[2]});
    inputs.insert(inputs.end(), places.down - kFirstExpertMatrix, {up[0], up[1], rank});
  }
  if (places.down_adapter >= 0)
    inputs.insert(inputs.end(), {{up[0], rank, up[1]}, {up[0], up[2], rank}});
}

void define_experts(const Definition& def) {
  const char* const inputs =
      "x, the router's logits, optionally a gate, the matrices up and down, optionally a bias for "
      "each matrix, optionally a bias of the choice or a scale of each expert, and any adapters";
  def.takes(4, 14, inputs,
            {"function", "limit", "up_limit", "expert_scales", "top_k", "normalised", "scoring",
             "scale", "groups", "top_groups", "group_leaders", "weighs_inputs", "dropout",
             "adapts_up", "adapts_down", "adapter_scale"});
  def.require_ids_at(-1);
  const Dims& x = def.input(0).dims;
  const Dims rows = x.slice(0, x.size() - 1);
  def.require(rows.contains(kBatchDim), 0, "it must be [..., batch, ..., features]");
  const int experts = def.input(1).dims.back();
  def.require_dims(1, rows + Dims{experts});
  for (const int input : {kFirstExpertMatrix, kFirstExpertMatrix + 1})
    def.require(def.input(input).dims.size() == 3, input, "it must be [experts, inner, features]");
  ExpertsAttributes attributes;
  read_adapters(def, attributes);
  def.op.attributes = attributes;
  const ExpertInputs places(def.graph, def.op);
  const int matrices = places.down + 1 - kFirstExpertMatrix;
  const int expected =
      places.down + 1 + (places.first_bias < 0 ? 0 : matrices) + (places.choice_bias < 0 ? 0 : 1);
  if (matrices < 2 || matrices > 3 || expected != places.end_of_base)
    def.node["inputs"].fail("are not those of experts", fmt::format("give {}", inputs));

  const Dims tokens = def.add_factors(rows, FactorKind::Free);
  const Dims up = def.add_factors({experts, def.input(kFirstExpertMatrix).dims[1], x.back()},
                                  FactorKind::Unsplittable);
  def.rule.output = tokens + Dims{up[2]};
  def.rule.inputs = {def.rule.output, tokens + Dims{up[0]}};
  def.rule.inputs.insert(def.rule.inputs.end(), matrices - 1, up);
  def.rule.inputs.push_back({up[0], up[2], up[1]});
  for (int matrix = 0; places.first_bias >= 0 && matrix < matrices; ++matrix)
    def.rule.inputs.push_back(def.rule.inputs[kFirstExpertMatrix + matrix].slice(0, 2));
  bool has_scales = false;
  def.read_flag("expert_scales", has_scales);
  if (has_scales && places.choice_bias < 0)
    def.node["expert_scales"].fail("is set, but the last input is no vector",
                                   "add a parameter with a scale for each expert");
  if (places.choice_bias >= 0) {
    def.require(has_scales || def.input(places.choice_bias).frozen, places.choice_bias,
                "a bias of the choice has no gradient, so it must be frozen");
    def.rule.inputs.push_back({up[0]});
  }
  add_adapter_factors(def, places, up);
  attributes.activation = def.read_activation();
  attributes.routing = read_routing(def, def.graph.dims[experts].size);
  def.read_flag("weighs_inputs", attributes.weighs_inputs);
  attributes.has_scales = has_scales;
  def.op.attributes = attributes;

  def.rule.must_split = true;
  def.rule.first_matrix = kFirstExpertMatrix;
  def.rule.last_matrix = places.down;
  def.rule.keeps_input[0] = attributes.weighs_inputs;
  def.rule.keeps_input[1] = true;
  for (int input = kFirstExpertMatrix; def.has_input(input); ++input) {
    Dims dims;
    for (const int factor : def.rule.inputs[input]) dims.push_back(def.rule.factors[factor].dim);
    def.require_parameter(input);
    def.require_dims(input, dims);
    def.rule.keeps_input[input] = input <= places.down || input >= places.end_of_base ||
                                  (has_scales && input == places.choice_bias);
    if ((input < places.down || input == places.up_adapter) && def.input(input).has_gradient())
      def.rule.keeps_input[0] = true;
  }
}

double experts_training_flops(const Graph& graph, const Operator& op) {
  const Shape logits = graph.input_shape(op, 1);
  const auto experts = static_cast<double>(logits.back());
  const double rows = static_cast<double>(element_count(logits)) / experts *
                      op.as<ExpertsAttributes>().routing.top_k;
  double products = 0;
  for (int input = kFirstExpertMatrix; input < length(op.inputs); ++input) {
    const Shape shape = graph.input_shape(op, input);
    if (shape.size() != 3) continue;
    products += static_cast<double>(element_count(shape)) / experts *
                (1 + gradient_passes(graph, op.output) + gradient_passes(graph, op.inputs[input]));
  }
  return 2 * rows * products;
}

void shrink_experts(Operator& op, const ShardMultiples&, Graph& graph) {
  RouteOptions& routing = op.as<ExpertsAttributes>().routing;
  routing.top_k =
      static_cast<int>(std::min<std::int64_t>(routing.top_k, graph.input_shape(op, 1).back()));
  routing.groups = routing.top_groups = 1;
}

}  // namespace

ExpertInputs::ExpertInputs(const Graph& graph, const Operator& op)
    : end_of_base(length(op.inputs)) {
  const auto& attributes = op.as<ExpertsAttributes>();
  const auto has_rank = [&](int input, int rank) {
    return input >= 0 && input < end_of_base && graph.tensors[op.inputs[input]].dims.size() == rank;
  };
  if (attributes.adapts_down) down_adapter = end_of_base -= 2;
  while (has_rank(down + 1, 3)) ++down;
  if (attributes.adapts_up) {
    // The adapter has as many inputs as there are matrices. It follows them at once, unless there
    // are biases or scales.
    if (down + 1 == end_of_base) down -= (end_of_base - kFirstExpertMatrix) / 2;
    up_adapter = end_of_base -= down + 1 - kFirstExpertMatrix;
  }
  if (has_rank(down + 1, 2)) first_bias = down + 1;
  if (has_rank(end_of_base - 1, 1)) choice_bias = end_of_base - 1;
  if (attributes.has_scales) std::swap(scales, choice_bias);
}

const OperatorType kExpertsOperator{
    .define = define_experts,
    .training_flops = experts_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = shrink_experts,
    .first_parameter = kFirstExpertMatrix,
    .ids = std::nullopt,
};

}  // namespace tp_plan
