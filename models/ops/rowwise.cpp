#include "models/ops/definition.hpp"

// Softmax, and norms without weights.

namespace tp_plan {
namespace {

void define_rows(const Definition& def, RowOptions options) {
  def.require_ids_at(-1);
  def.map_first_input();
  options.over = def.read_places("over", def.input(0).dims);
  if (options.over.empty()) def.node["over"].fail("is empty", "name the dimensions of a row");
  for (const int factor : options.over) def.rule.factors[factor].kind = FactorKind::Unsplittable;
  def.op.attributes = options;
}

void define_softmax(const Definition& def) {
  def.takes(1, 1, "one tensor", {"over", "log"});
  bool is_log = false;
  def.read_flag("log", is_log);
  define_rows(def, {is_log ? RowFunction::LogSoftmax : RowFunction::Softmax, {}});
  def.rule.keeps_output = true;
}

void define_normalise(const Definition& def) {
  def.takes(1, 1, "one tensor", {"over", "centred", "epsilon", "dropout"});
  bool is_centred = true;
  def.read_flag("centred", is_centred);
  RowOptions options{is_centred ? RowFunction::Standardise : RowFunction::UnitRms, {}, 1e-5F};
  def.read_number("epsilon", options.epsilon, 0, 1);
  define_rows(def, options);
  def.rule.keeps_input = {true};
}

}  // namespace

const OperatorType kSoftmaxOperator{
    .define = define_softmax,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

const OperatorType kNormaliseOperator{
    .define = define_normalise,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
