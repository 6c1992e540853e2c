#include "core/arithmetic.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

/// The backward pass is taken to have twice the forward pass's FLOPs, as a GEMM's has.
CustomOptions custom_kernel_options(const OperatorCall& call, const Emitter& emitter,
                                    bool backward) {
  const Operator& op = emitter.graph.ops[call.op];
  Shape points = Shape::filled(length(op.rule.factors), 1);
  for (int input = 0; input < length(op.inputs); ++input) {
    const Shape shard = largest_shard(call.inputs[input].layout, emitter.mesh);
    for (int dim = 0; dim < shard.size(); ++dim) points[op.rule.inputs[input][dim]] = shard[dim];
  }
  const Shape result = largest_shard(call.output.layout, emitter.mesh);
  for (int dim = 0; dim < result.size(); ++dim) points[op.rule.output[dim]] = result[dim];
  double flops = op.as<CustomAttributes>().flops * (backward ? 2 : 1);
  for (const std::int64_t size : points) flops *= static_cast<double>(size);
  return {op.as<CustomAttributes>().kernel, flops, backward};
}

void custom_forward(const Operator&, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Custom, call.inputs, {call.output},
                 custom_kernel_options(call, emitter, false));
}

void custom_gradients(const Operator&, OperatorCall& call, Emitter& emitter) {
  std::vector<Operand> operands = call.inputs;
  operands.push_back(call.output_gradient);
  emitter.kernel(KernelKind::Custom, std::move(operands), call.input_gradients,
                 custom_kernel_options(call, emitter, true));
}

}  // namespace

const OperatorLowering kCustomLowering{
    .forward = custom_forward,
    .input_gradients = custom_gradients,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
