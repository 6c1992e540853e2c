#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

void define_activation(const Definition& def) {
  def.takes(1, 2, "x and optionally a tensor that f(x) multiplies",
            {"function", "limit", "up_limit", "dropout", "written_out"});
  def.require_ids_at(-1);
  if (def.has_input(1)) def.require_dims(1, def.input(0).dims);
  def.map_first_input();
  def.rule.inputs.assign(def.op.inputs.size(), def.rule.output);
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  def.op.attributes = def.read_activation();
}

}  // namespace

const OperatorType kActivationOperator{
    .define = define_activation,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
