#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {
namespace {

RotaryOptions rotary_options(const Operator& op, const Emitter& emitter, double direction) {
  const Dims& dims = emitter.graph.tensors[op.inputs[0]].dims;
  const auto& rotation = op.as<Rotation>();
  const std::int64_t size = emitter.graph.dims[dims.back()].size;
  RotaryOptions options{
      dims.index_of(kSeqDim), {}, 0, rotation.interleaved, static_cast<float>(rotation.amplitude),
      rotation.offset};
  const std::vector<double> frequencies = rotation.frequencies(size, emitter.plan.workload.seq_len);
  options.frequencies.reserve(frequencies.size());
  for (const double frequency : frequencies)
    options.frequencies.push_back(static_cast<float>(direction * frequency));
  if (rotation.from_end) options.first_feature = size - (2 * std::ssize(options.frequencies));
  return options;
}

void rotary_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Rotary, call.inputs, {call.output}, rotary_options(op, emitter, 1));
}

/// The gradient of a rotation is the opposite rotation.
void rotary_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Rotary, {call.output_gradient, call.inputs[1]},
                 {call.input_gradients[0]}, rotary_options(op, emitter, -1));
}

}  // namespace

const OperatorLowering kRotaryLowering{
    .forward = rotary_forward,
    .input_gradients = rotary_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
