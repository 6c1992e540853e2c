#include "core/arithmetic.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

void elementwise_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Elementwise, call.inputs, {call.output},
                 ElementwiseOptions{op.as<ScalarCall>(), op.rule.inputs, op.rule.output});
}

/// Reads only the inputs that the derivative depends on, as the others have not been saved.
void elementwise_gradient(const Operator& op, const OperatorCall& call, int argument,
                          Emitter& emitter) {
  const auto& whole = op.as<ScalarCall>();
  const int input = whole.operands[argument];
  const Slope reads = info_of(whole.function).reads;
  ElementwiseOptions options{whole, {}, op.rule.inputs[input], argument};
  std::vector<Operand> operands;
  for (int& operand : options.call.operands) {
    if (operand < 0 || reads == Slope::None || (reads == Slope::Others && operand == input)) {
      operand = -1;
      continue;
    }
    options.inputs.push_back(op.rule.inputs[operand]);
    operands.push_back(call.inputs[operand]);
    operand = length(operands) - 1;
  }
  options.inputs.push_back(op.rule.output);
  operands.push_back(call.output_gradient);
  emitter.kernel(KernelKind::Elementwise, std::move(operands), {call.input_gradients[input]},
                 std::move(options));
}

void elementwise_gradients(const Operator& op, const OperatorCall& call, bool of_parameters,
                           Emitter& emitter) {
  for (int argument = 0; argument < kMostArguments; ++argument) {
    const int input = op.as<ScalarCall>().operands[argument];
    if (input >= 0 && wants_gradient(op, input, of_parameters, emitter.graph))
      elementwise_gradient(op, call, argument, emitter);
  }
}

void elementwise_input_gradients(const Operator& op, OperatorCall& call, Emitter& emitter) {
  elementwise_gradients(op, call, false, emitter);
}

void elementwise_parameter_gradients(const Operator& op, const OperatorCall& call,
                                     Emitter& emitter) {
  elementwise_gradients(op, call, true, emitter);
}

}  // namespace

const OperatorLowering kElementwiseLowering{
    .forward = elementwise_forward,
    .input_gradients = elementwise_input_gradients,
    .parameter_gradients = elementwise_parameter_gradients,
};

}  // namespace tp_plan
