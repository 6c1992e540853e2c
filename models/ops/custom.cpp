#include "models/ops/definition.hpp"
#include "models/ops/equation.hpp"

namespace tp_plan {
namespace {

void define_custom(const Definition& def) {
  constexpr int kMostInputs = 64;
  def.takes(1, kMostInputs, fmt::format("from 1 to {} tensors", kMostInputs),
            {"equation", "dims", "whole", "flops", "kernel", "dropout"});
  define_by_equation(def);
  def.rule.keeps_input.assign(def.op.inputs.size(), true);
  CustomAttributes custom{def.node["kernel"].text()};
  def.read_number("flops", custom.flops, 0, 1e9);
  def.op.attributes = std::move(custom);
  for (int input = 0; def.has_input(input) && def.rule.weight < 0; ++input) {
    const Tensor& tensor = def.input(input);
    if (tensor.role == TensorRole::Parameter && tensor.dims.size() > 1) def.rule.weight = input;
  }
}

/// The backward pass is taken to have twice the forward pass's FLOPs, as a GEMM's has.
double custom_training_flops(const Graph& graph, const Operator& op) {
  return (1 + (2 * gradient_passes(graph, op.output))) * op.as<CustomAttributes>().flops *
         factor_points(graph, op);
}

}  // namespace

const OperatorType kCustomOperator{
    .define = define_custom,
    .training_flops = custom_training_flops,
    .sequence_state = no_sequence_state,
    .shrink = nothing_to_shrink,
    .first_parameter = std::nullopt,
    .ids = std::nullopt,
};

}  // namespace tp_plan
