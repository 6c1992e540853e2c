#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

void rowwise_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Rowwise, call.inputs, {call.output}, op.as<RowOptions>());
}

void rowwise_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::RowwiseBackward,
                 {op.rule.keeps_output ? call.output : call.inputs[0], call.output_gradient},
                 call.input_gradients, op.as<RowOptions>());
}

}  // namespace

const OperatorLowering kSoftmaxLowering{
    .forward = rowwise_forward,
    .input_gradients = rowwise_gradient,
    .parameter_gradients = no_parameter_gradients,
};

const OperatorLowering kNormaliseLowering{
    .forward = rowwise_forward,
    .input_gradients = rowwise_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
