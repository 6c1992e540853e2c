#include "models/ops/definition.hpp"

namespace tp_plan {
namespace {

void define_cross_entropy(const Definition& def) {
  def.takes(2, 2, "logits and labels", {"weight"});
  def.read_weight();
  def.require_ids_at(1);
  const Dims& logits = def.input(0).dims;
  def.require(logits.back() != kBatchDim && logits.back() != kSeqDim, 0,
              "its last dimension must be the classes");
  def.require(def.input(1).input_kind != InputKind::Positions, 1, "positions are not labels");
  def.require_dims(1, logits.slice(0, logits.size() - 1));
  const Dims rows = def.add_factors(def.input(1).dims, FactorKind::Reduced);
  def.rule.inputs = {rows + def.add_factors({logits.back()}, FactorKind::Exchange), rows};
  def.rule.keeps_input = {true, true};
}

std::int64_t class_count(const Graph& graph, const Operator& op) {
  return graph.input_shape(op, 0).back();
}

}  // namespace

const OperatorType kCrossEntropyOperator{
    .define = define_cross_entropy,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = IdInput{1, InputKind::Labels, class_count},
};

}  // namespace tp_plan
