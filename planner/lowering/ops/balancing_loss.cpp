#include "planner/lowering/ops/balancing_loss.hpp"

#include "core/error.hpp"
#include "planner/lowering/optimizer_step.hpp"

namespace tp_plan {
namespace {

/// The labels, sharded like the tokens that are routed. Tokens without one do not count, or padding
/// would.
Operand routed_labels(const Dims& tokens, const Sharding& sharding, ProgramRecorder& emitter) {
  const Operator& loss = emitter.graph.loss();
  if (loss.kind != OpKind::CrossEntropy || emitter.graph.tensors[loss.inputs[1]].dims != tokens)
    throw InputError("--balancing-loss: needs a label for each token that the experts get",
                     "leave it out, or end the model in a cross_entropy over those tokens");
  return emitter.feed(loss.inputs[1], sharding);
}

/// [sequences, experts]. Ranks that divide a sequence each count their part of it.
TensorLayout counts_layout(const TensorLayout& logits, int batch_dim) {
  TensorLayout layout{DType::Fp32, {logits.shape[batch_dim], logits.shape.back()}, logits.sharding};
  for (Placement& placement : layout.sharding) {
    if (placement.kind != PlacementKind::Split) continue;
    placement = placement.dim == batch_dim ? split_on(0) : Placement{PlacementKind::Partial};
  }
  return layout;
}

}  // namespace

TensorLayout balancing_total_layout(const Emitter& emitter) {
  return {DType::Fp32, {}, Sharding::filled(emitter.mesh.axis_count(), {PlacementKind::Partial})};
}

void lower_balancing_loss(const OperatorCall& experts, ProgramRecorder& emitter) {
  const std::optional<BufferRef> total = emitter.stage_program.balancing_loss;
  if (!total) return;
  const Operator& op = emitter.graph.ops[experts.op];
  const Operand& logits = experts.inputs[1];
  const Operand& chosen = experts.stash.front();
  const Dims& dims = emitter.graph.tensors[op.inputs[1]].dims;
  const Operand labels =
      routed_labels(dims.slice(0, dims.size() - 1), logits.layout.sharding, emitter);
  RouteOptions options = op.as<ExpertsAttributes>().routing;
  options.batch_dim = dims.index_of(kBatchDim);
  options.balancing_weight = static_cast<float>(emitter.options.balancing_loss);

  const Operand counts = emitter.allocate(counts_layout(logits.layout, options.batch_dim));
  emitter.kernel(KernelKind::CountChoices, {chosen, labels}, {counts}, options);
  lower_sum_in_place(counts, emitter);
  const Operand terms = emitter.allocate(row_statistics(logits.layout, 1));
  emitter.kernel(KernelKind::Balance, {logits, labels, counts},
                 {accumulating(experts.input_gradients[1]), terms}, options);
  emitter.kernel(KernelKind::Sum, {terms},
                 {accumulating({*total, balancing_total_layout(emitter)})}, DimensionMap{});
}

}  // namespace tp_plan
