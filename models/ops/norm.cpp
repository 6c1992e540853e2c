#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

void define_norm(const Definition& def) {
  def.takes(2, 3, "x, a weight and optionally a bias",
            {"epsilon", "weight_offset", "dropout", "written_out"});
  def.require_ids_at(-1);
  const Dims& x = def.input(0).dims;
  def.map_first_input();
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  for (int input = 1; def.has_input(input); ++input) {
    def.require_parameter(input);
    def.require_dims(input, last_dims(x, 1));
    def.rule.inputs.push_back(last_dims(def.rule.output, 1));
  }
  def.rule.keeps_input[0] = def.rule.keeps_input[1] = true;
  NormOptions options{.centred = def.op.kind == OpKind::LayerNorm, .epsilon = 1e-5};
  def.read_number("epsilon", options.epsilon, 0, 1);
  def.read_number("weight_offset", options.weight_offset, -1e3, 1e3);
  def.op.attributes = options;
}

}  // namespace

const OperatorType kLayerNormOperator{
    .define = define_norm,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = 1,
    .ids = std::nullopt,
};

const OperatorType kRmsNormOperator{
    .define = define_norm,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = 1,
    .ids = std::nullopt,
};

}  // namespace tp_plan
