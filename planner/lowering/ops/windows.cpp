#include "core/arithmetic.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"

// Slices, windows and concatenation, whose gradients are one another.

namespace tp_plan {
namespace {

/// The elements of a tensor's dimensions between the outer and the inner ones.
std::int64_t length_between(const Shape& shape, int outer_dims, int inner_dims) {
  return element_count(shape.slice(outer_dims, shape.size() - inner_dims));
}

/// Copies `whole` into `windows`, or with Fold adds those up in it.
void lower_windows(const Operator& op, KernelKind kind, const Operand& whole,
                   const Operand& windows, Emitter& emitter) {
  auto [options, has_grid] = op.as<WindowAttributes>();
  const Operand& read = kind == KernelKind::Fold ? windows : whole;
  const Operand& written = kind == KernelKind::Fold ? whole : windows;
  // cuDNN's convolutions and pooling read their windows in place.
  if (!emitter.traits.own_backend && op.kind != OpKind::Slice) {
    emitter.emit(Reservation{.takes = {written}, .keeps = {read}});
    return;
  }
  if (!has_grid) {
    const int tap_dims = op.kind == OpKind::Slice ? 0 : 1;
    WindowAxis& axis = options.axes[0];
    axis.size = length_between(whole.layout.shape, options.outer_dims, options.inner_dims);
    axis.count =
        length_between(windows.layout.shape, options.outer_dims, options.inner_dims + tap_dims);
    axis.taps = tap_dims > 0 ? windows.layout.shape.back() : 1;
  }
  emitter.kernel(kind, {read}, {written}, options);
}

void unfold_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  lower_windows(op, KernelKind::Unfold, call.inputs[0], call.output, emitter);
}

void unfold_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  lower_windows(op, KernelKind::Fold, call.input_gradients[0], call.output_gradient, emitter);
}

void fold_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  lower_windows(op, KernelKind::Fold, call.output, call.inputs[0], emitter);
}

void fold_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  lower_windows(op, KernelKind::Unfold, call.output_gradient, call.input_gradients[0], emitter);
}

void concat_forward(const Operator& op, OperatorCall& call, Emitter& emitter) {
  emitter.kernel(KernelKind::Concat, call.inputs, {call.output}, op.as<ConcatOptions>());
}

void concat_gradients(const Operator& op, OperatorCall& call, Emitter& emitter) {
  const auto [outer_dims, inner_dims] = op.as<ConcatOptions>();
  WindowAxis axis{.size = length_between(call.output.layout.shape, outer_dims, inner_dims)};
  for (int input = 0; input < length(op.inputs); ++input) {
    axis.count = length_between(call.inputs[input].layout.shape, outer_dims, inner_dims);
    if (emitter.graph.tensors[op.inputs[input]].has_gradient())
      emitter.kernel(KernelKind::Unfold, {call.output_gradient}, {call.input_gradients[input]},
                     WindowOptions{{axis}, outer_dims, inner_dims});
    axis.start += axis.count;
  }
}

}  // namespace

const OperatorLowering kSliceLowering{
    .forward = unfold_forward,
    .input_gradients = unfold_gradient,
    .parameter_gradients = no_parameter_gradients,
};

const OperatorLowering kUnfoldLowering{
    .forward = unfold_forward,
    .input_gradients = unfold_gradient,
    .parameter_gradients = no_parameter_gradients,
};

const OperatorLowering kFoldLowering{
    .forward = fold_forward,
    .input_gradients = fold_gradient,
    .parameter_gradients = no_parameter_gradients,
};

const OperatorLowering kConcatLowering{
    .forward = concat_forward,
    .input_gradients = concat_gradients,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
