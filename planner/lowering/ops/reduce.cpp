#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

float reduction_scale(const Operator& op, const OperatorCall& call) {
  if (op.as<ReduceFunction>() != ReduceFunction::Mean) return 1;
  return static_cast<float>(static_cast<double>(element_count(call.output.layout.shape)) /
                            static_cast<double>(element_count(call.inputs[0].layout.shape)));
}

void lower_maxima(const Operator& op, const Operand& x, const Operand& maxima, Emitter& emitter) {
  emitter.kernel(KernelKind::Elementwise, {x}, {maxima},
                 ElementwiseOptions{{}, op.rule.inputs, op.rule.output, -1, true});
}

void reduce_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  if (op.as<ReduceFunction>() == ReduceFunction::Max) {
    lower_maxima(op, call.inputs[0], call.output, emitter);
    return;
  }
  emitter.kernel(KernelKind::Product, call.inputs, {call.output},
                 ProductOptions{op.rule.inputs, op.rule.output, reduction_scale(op, call)});
}

/// Equal maxima share the gradient. They are found again, since dropout may have changed the
/// output.
void maximum_gradient(const Operator& op, const OperatorCall& call, Emitter& emitter) {
  const Dims& all = op.rule.inputs[0];
  const Dims& kept = op.rule.output;
  const Operand& x = call.inputs[0];
  const Operand maxima = emitter.allocate(call.output.layout);
  const Operand ties = emitter.allocate(call.output.layout);
  const Operand share = emitter.allocate(call.output_gradient.layout);
  lower_maxima(op, x, maxima, emitter);
  emitter.kernel(KernelKind::Elementwise, {x, maxima}, {ties},
                 ElementwiseOptions{{ScalarFunction::Equal, {0, 1, -1}}, {all, kept}, kept});
  emitter.kernel(KernelKind::Elementwise, {call.output_gradient, ties}, {share},
                 ElementwiseOptions{{ScalarFunction::Divide, {0, 1, -1}}, {kept, kept}, kept});
  emitter.kernel(KernelKind::Elementwise, {x, maxima, share}, call.input_gradients,
                 ElementwiseOptions{{ScalarFunction::IfEqual, {0, 1, 2}}, {all, kept, kept}, all});
}

void reduce_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  if (op.as<ReduceFunction>() == ReduceFunction::Max) {
    maximum_gradient(op, call, emitter);
    return;
  }
  emitter.kernel(KernelKind::Product, {call.output_gradient}, call.input_gradients,
                 ProductOptions{{op.rule.output}, op.rule.inputs[0], reduction_scale(op, call)});
}

}  // namespace

const OperatorLowering kReduceLowering{
    .forward = reduce_forward,
    .input_gradients = reduce_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
