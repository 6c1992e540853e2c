#include "models/ops/definition.hpp"
#include "models/ops/equation.hpp"

namespace tp_plan {
namespace {

void define_reduce(const Definition& def) {
  def.takes(1, 1, "one tensor", {"function", "equation", "dropout"});
  define_by_equation(def);
  const auto function = def.node["function"].choice<ReduceFunction>();
  def.op.attributes = function;
  if (function != ReduceFunction::Max) return;
  for (Factor& factor : def.rule.factors) {
    if (factor.kind == FactorKind::Reduced) factor.kind = FactorKind::Unsplittable;
  }
  def.rule.keeps_input = {true};
}

}  // namespace

const OperatorType kReduceOperator{
    .define = define_reduce,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
