#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

void table_rotary_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::TableRotary, call.inputs, {call.output}, op.as<TableRotaryOptions>());
}

void table_rotary_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  TableRotaryOptions options = op.as<TableRotaryOptions>();
  options.transposed = true;
  emitter.kernel(KernelKind::TableRotary, {call.output_gradient, call.inputs[1], call.inputs[2]},
                 {call.input_gradients[0]}, std::move(options));
}

}  // namespace

const OperatorLowering kTableRotaryLowering{
    .forward = table_rotary_forward,
    .input_gradients = table_rotary_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
