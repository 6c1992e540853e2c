#include <cfloat>

#include "models/ops/definition.hpp"
#include "models/ops/equation.hpp"

namespace tp_plan {
namespace {

/// The inputs fill, in order, the arguments that are not given as numbers.
ScalarCall read_scalar_call(const Definition& def) {
  ScalarCall call{def.node["function"].choice<ScalarFunction>(), {-1, -1, -1}};
  const int arguments = info_of(call.function).arguments;
  int inputs = 0;
  for (int argument = 0; argument < kMostArguments; ++argument) {
    const std::string key(1, static_cast<char>('a' + argument));
    if (argument >= arguments && def.node.has(key))
      def.node[key].fail("is no argument of this function", "remove it");
    def.read_number(key, call.numbers[argument], -FLT_MAX, FLT_MAX);
    if (argument < arguments && !def.node.has(key)) call.operands[argument] = inputs++;
  }
  if (inputs != length(def.op.inputs))
    def.node["inputs"].fail(
        fmt::format("names {} tensors", def.op.inputs.size()),
        fmt::format("{} has {} arguments, each a tensor or a number under a, b or c",
                    name_of(call.function), arguments));
  return call;
}

void define_elementwise(const Definition& def) {
  def.takes(1, kMostArguments, "one to three tensors",
            {"function", "equation", "dims", "a", "b", "c", "dropout"});
  const ScalarCall call = read_scalar_call(def);
  def.op.attributes = call;
  define_by_equation(def);
  for (const Factor& factor : def.rule.factors) {
    if (factor.kind == FactorKind::Reduced &&
        (factor.dim == kSeqDim || def.size_of(factor.dim) > 1))
      def.node["equation"].fail("leaves a dimension out of the output",
                                "keep it, and sum over it with `reduce`");
  }
  const Slope reads = info_of(call.function).reads;
  for (int input = 0; def.has_input(input); ++input) {
    for (int other = 0; def.has_input(other); ++other) {
      if (reads == Slope::All ||
          (reads == Slope::Others && other != input && def.input(other).has_gradient()))
        def.rule.keeps_input[input] = true;
    }
  }
}

}  // namespace

const OperatorType kElementwiseOperator{
    .define = define_elementwise,
    .training_flops = no_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
