#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/ops/sampling.hpp"
#include "planner/lowering/reshard.hpp"

namespace tp_plan {
namespace {

/// Over a split vocabulary, ranks exchange three numbers a token and never the logits.
void lower_loss(OperatorCall& call, Emitter& emitter) {
  const Operand& logits = call.inputs[0];
  const Operand& labels = call.inputs[1];
  const AxisSet axes = axes_with(logits.layout.sharding, split_on(logits.layout.shape.size() - 1));
  const Operand maxima = emitter.allocate(row_statistics(logits.layout, 1));
  for (int chunk = 0; chunk < emitter.loss_chunks(); ++chunk)
    emitter.kernel(KernelKind::RowMax, {logits}, {maxima});
  if (axes != 0)
    lower_all_reduce(maxima, maxima, emitter.mesh.group(axes), Reduction::Max, emitter);
  const Operand sums = emitter.allocate(row_statistics(logits.layout, 2));
  for (int chunk = 0; chunk < emitter.loss_chunks(); ++chunk)
    emitter.kernel(KernelKind::RowSums, {logits, labels, maxima}, {sums});
  if (axes != 0) lower_all_reduce(sums, sums, emitter.mesh.group(axes), Reduction::Sum, emitter);
  call.stash = {emitter.allocate(sums.layout)};
  emitter.kernel(KernelKind::CrossEntropy, {labels, maxima, sums},
                 {accumulating(call.output), call.stash[0]});
}

/// In inference the loss is replaced by sampling a token.
void cross_entropy_forward(const Operator&, OperatorCall& call, Emitter& emitter) {
  if (emitter.options.pass == Pass::Training) {
    lower_loss(call, emitter);
  } else {
    lower_sampling(call, emitter);
  }
}

void cross_entropy_gradient(const Operator& op, OperatorCall& call, Emitter& emitter) {
  const auto weight = static_cast<float>(op.as<LossAttributes>().weight);
  const Operand& gradient = call.input_gradients[0];
  const Operand unweighted =
      weight != 1 && gradient.accumulate ? emitter.allocate(gradient.layout) : gradient;
  const Dims& logits = op.rule.inputs[0];
  // A framework's loss in tiles saves none. It makes each again, where its gradient then goes.
  const bool is_tiled = emitter.plan.workload.chunked_loss && emitter.traits.loss_tile_tokens > 0;
  if (is_tiled) emitter.emit(Reservation{.takes = {unweighted}});
  for (int chunk = 0; chunk < emitter.loss_chunks(); ++chunk) {
    emitter.kernel(KernelKind::CrossEntropyBackward,
                   {is_tiled ? unweighted : call.inputs[0], call.inputs[1], call.stash[0]},
                   {unweighted});
    if (weight != 1)
      emitter.kernel(KernelKind::Product, {unweighted}, {gradient},
                     ProductOptions{{logits}, logits, weight});
  }
}

}  // namespace

const OperatorLowering kCrossEntropyLowering{
    .forward = cross_entropy_forward,
    .input_gradients = cross_entropy_gradient,
    .parameter_gradients = no_parameter_gradients,
};

}  // namespace tp_plan
