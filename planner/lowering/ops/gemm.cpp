#include "core/arithmetic.hpp"
#include "planner/lowering/ops/einsum.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

/// A linear operator's share of the fused GEMM that another framework runs for all linear operators
/// with the same input.
JointGemm joint_gemm(const Operator& op, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const auto joins = [&](const Operator& each) {
    return each.kind == OpKind::Linear && !graph.is_router(each) &&
           !graph.tensors[each.inputs[1]].is_adapter;
  };
  if (!emitter.traits.joins_projections || !joins(op)) return {};
  const auto width = [&](const Operator& each) {
    return static_cast<double>(element_count(graph.shape_of(graph.tensors[each.inputs[1]].dims)));
  };
  double all = 0;
  for (const Use use : graph.tensors[op.inputs[0]].uses) {
    if (use.input == 0 && joins(graph.ops[use.op])) all += width(graph.ops[use.op]);
  }
  return {static_cast<float>(width(op) / all), op.rule.output.back()};
}

GemmLoweringOptions gemm_options(const Operator& op, const Emitter& emitter) {
  return {op.as<GemmAttributes>().scale, emitter.gemm_dtype(op), {}, joint_gemm(op, emitter)};
}

void gemm_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  GemmLoweringOptions options = gemm_options(op, emitter);
  if (op.rule.addend >= 0) options.bias = call.inputs[op.rule.addend];
  lower_gemm({call.inputs[0], op.rule.inputs[0]}, {call.inputs[1], op.rule.inputs[1]},
             {call.output, op.rule.output}, options, emitter);
}

void gemm_gradients(const Operator& op, const OperatorCall& call, bool of_parameters,
                    Emitter& emitter) {
  for (int input = 0; input < length(op.inputs); ++input) {
    if (!wants_gradient(op, input, of_parameters, emitter.graph)) continue;
    const Operand& gradient = call.input_gradients[input];
    if (input == op.rule.addend) {
      emitter.kernel(KernelKind::Sum, {call.output_gradient}, {gradient},
                     places_in_output(op.rule, input));
    } else {
      GemmLoweringOptions options = gemm_options(op, emitter);
      options.a_is_gradient = true;
      lower_gemm({call.output_gradient, op.rule.output},
                 {call.inputs[1 - input], op.rule.inputs[1 - input]},
                 {gradient, op.rule.inputs[input]}, options, emitter);
    }
  }
}

void gemm_input_gradients(const Operator& op, OperatorCall& call, Emitter& emitter) {
  gemm_gradients(op, call, false, emitter);
}

void gemm_parameter_gradients(const Operator& op, const OperatorCall& call, Emitter& emitter) {
  gemm_gradients(op, call, true, emitter);
}

}  // namespace

const OperatorLowering kLinearLowering{
    .forward = gemm_forward,
    .input_gradients = gemm_input_gradients,
    .parameter_gradients = gemm_parameter_gradients,
};

const OperatorLowering kMatmulLowering{
    .forward = gemm_forward,
    .input_gradients = gemm_input_gradients,
    .parameter_gradients = gemm_parameter_gradients,
};

}  // namespace tp_plan
