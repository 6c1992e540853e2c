#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

double mean_scale(const Operand& x, const Emitter& emitter) {
  return 1 /
         (static_cast<double>(element_count(x.layout.shape)) * emitter.plan.layout.micro_batches);
}

ScaleOptions gradient_scale_of(const Operator& op, const OperatorCall& call, double slope,
                               const Emitter& emitter) {
  return {slope * op.as<LossAttributes>().weight * mean_scale(call.inputs[0], emitter)};
}

void mean_square_forward(const Operator&, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::SquareSum, call.inputs, {accumulating(call.output)},
                 ScaleOptions{mean_scale(call.inputs[0], emitter)});
}

void mean_square_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Scale, call.inputs, call.input_gradients,
                 gradient_scale_of(op, call, 2, emitter));
}

void mean_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(
      KernelKind::Product, call.inputs, {accumulating(call.output)},
      ProductOptions{op.rule.inputs, {}, static_cast<float>(mean_scale(call.inputs[0], emitter))});
}

/// Only the kernel Scale knows the loss scale, so it is given ones.
void mean_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  const Operand ones = emitter.allocate(call.inputs[0].layout);
  emitter.kernel(KernelKind::Elementwise, call.inputs, {ones},
                 ElementwiseOptions{
                     {ScalarFunction::Copy, {-1, -1, -1}, {1}}, op.rule.inputs, op.rule.inputs[0]});
  emitter.kernel(KernelKind::Scale, {ones}, call.input_gradients,
                 gradient_scale_of(op, call, 1, emitter));
}

}  // namespace

const OperatorLowering kMeanLowering{
    .forward = mean_forward,
    .input_gradients = mean_gradient,
    .parameter_gradients = no_parameter_gradients,
};

const OperatorLowering kMeanSquareLowering{
    .forward = mean_square_forward,
    .input_gradients = mean_square_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
