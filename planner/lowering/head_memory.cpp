#include "planner/lowering/head_memory.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/lowering/framework_memory.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

bool uses_fsdp2(const Emitter& emitter) {
  const Plan& plan = emitter.plan;
  return (plan.layout.zero == 3 || plan.workload.offload == Offload::All) &&
         emitter.traits.fp32_parameters && !emitter.traits.flat_parameters;
}

double gathered_block_bytes(int block, const Plan& plan) {
  double bytes = 0;
  for (int index = 0; index < length(plan.graph.tensors); ++index) {
    const Tensor& tensor = plan.graph.tensors[index];
    if (tensor.role == TensorRole::Parameter && tensor.block == block)
      bytes += static_cast<double>(element_count(plan.graph.shape_of(tensor.dims))) *
               weight_storage(plan, index).element_bytes(plan.workload.dtype);
  }
  return bytes;
}

/// Autocast caches its casts of trained weights until the forward pass ends. Layers that are not
/// recomputed save the same casts for backward, and have counted them.
double autocast_cache_bytes(const Plan& plan) {
  const Graph& graph = plan.graph;
  if (!plan.target->traits.autocasts || plan.layout.recompute() != Recompute::Full) return 0;
  double bytes = 0;
  for (const Operator& op : graph.ops) {
    if (op.kind == OpKind::Linear && can_recompute(graph, op.block) &&
        !graph.tensors[op.inputs[1]].frozen && is_seen_in_fp32(plan, op.inputs[1]))
      bytes += static_cast<double>(graph.layer_count(op.block) *
                                   element_count(graph.input_shape(op, 1)) *
                                   bytes_per_element(plan.workload.dtype));
  }
  return bytes;
}

}  // namespace

double prefetched_bytes(const Emitter& emitter) {
  const std::vector<LayerRun>& layers = emitter.graph.layers;
  if (!uses_fsdp2(emitter) || layers.size() < 2) return 0;
  return gathered_block_bytes(layers[layers.size() - 2].block, emitter.plan);
}

double embedding_prefetch_bytes(const Segment& segment, std::int64_t input_bytes,
                                const Emitter& emitter) {
  const std::vector<LayerRun>& layers = emitter.graph.layers;
  if (!uses_fsdp2(emitter) || segment.recompute != Recompute::Full ||
      segment.run.first_layer != 0 || !can_recompute(emitter.graph, segment.run.block))
    return 0;
  const std::int64_t freed =
      emitter.plan.workload.offload_activations ? 0 : (segment.run.count - 1) * input_bytes;
  return std::max(0.0, gathered_block_bytes(layers.front().block, emitter.plan) -
                           gathered_block_bytes(segment.run.block, emitter.plan) -
                           static_cast<double>(freed));
}

void hold_beside_head(const OperatorCall& call, std::vector<Operand> live, Emitter& emitter) {
  // An all-gather's buffer is freed only when the next one has arrived. So the head has its own
  // buffer beside its weights. The loss still has both, as the weights stay for backward, where the
  // Program gathers them again.
  const Operator& op = emitter.graph.ops[call.op];
  const double head = uses_fsdp2(emitter) ? gathered_block_bytes(op.block, emitter.plan) : 0;
  const double bytes = autocast_cache_bytes(emitter.plan) + (op.is_loss() ? 2 * head : head);
  if (bytes == 0) return;
  live.push_back(occupy(bytes, emitter));
  emitter.emit(Reservation{.keeps = std::move(live)});
}

}  // namespace tp_plan
