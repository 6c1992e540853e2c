#include "models/ops/definition.hpp"
#include "models/ops/equation.hpp"

// A rotary embedding whose angles are inputs, as they are for the positions in an image.

namespace tp_plan {
namespace {

void define_table_rotary(const Definition& def) {
  def.takes(3, 3, "x, the cosines and the sines", {"equation", "interleaved"});
  define_by_equation(def);
  const Dims& x = def.input(0).dims;
  if (def.rule.output != def.rule.inputs[0] || length(def.rule.factors) != x.size())
    def.node["equation"].fail("changes the dimensions of x", R"(write it as "bthd,td,td->bthd")");
  def.require(x.back() > kSeqDim && def.size_of(x.back()) % 2 == 0, 0,
              "its last dimension must be even");
  def.rule.factors.back().kind = FactorKind::Unsplittable;
  def.rule.factors.back().is_even = true;
  for (const int table : {1, 2}) {
    def.require(def.input(table).role == TensorRole::Input, table, "it must be an input");
    def.rule.keeps_input[table] = true;
  }
  TableRotaryOptions options{def.rule.inputs};
  def.read_flag("interleaved", options.interleaved);
  def.op.attributes = std::move(options);
}

}  // namespace

const OperatorType kTableRotaryOperator{
    .define = define_table_rotary,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
