#include "models/ops/definition.hpp"

// The losses that are the mean of a tensor, or of its squares.

namespace tp_plan {
namespace {

void define_mean(const Definition& def) {
  def.takes(1, 1, "one tensor", {"weight"});
  def.require_ids_at(-1);
  def.read_weight();
  def.rule.inputs = {def.add_factors(def.input(0).dims, FactorKind::Reduced)};
  def.rule.keeps_input = {true};
}

}  // namespace

const OperatorType kMeanOperator{
    .define = define_mean,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

const OperatorType kMeanSquareOperator{
    .define = define_mean,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
