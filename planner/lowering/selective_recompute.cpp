#include "planner/lowering/selective_recompute.hpp"

#include <algorithm>

#include "planner/fast_settings.hpp"

namespace tp_plan {
namespace {

/// Whether Transformer Engine runs this norm as a separate kernel, which it does before experts and
/// before latent attention.
bool is_unfused_norm(const Operator& op, const Block& block, const Graph& graph) {
  if (!op.is_norm()) return false;
  const auto routes = [&](Use use) { return graph.ops[use.op].kind == OpKind::Experts; };
  const auto is_latent = [&](int other) {
    return graph.ops[other].kind == OpKind::LatentAttention;
  };
  return std::ranges::any_of(graph.tensors[op.output].uses, routes) ||
         (op.inputs[0] == block.input && std::ranges::any_of(block.ops, is_latent));
}

/// Whether the operator is the norm before a layer's experts, or follows it: the router and the
/// routed and shared experts. The sums that end the layer save nothing anyway.
bool is_of_expert_block(int index, const Block& block, const Graph& graph) {
  const auto routes = [&](Use use) { return graph.ops[use.op].kind == OpKind::Experts; };
  return graph.ops[index].kind != OpKind::Add && std::ranges::any_of(block.ops, [&](int earlier) {
           return earlier <= index &&
                  std::ranges::any_of(graph.tensors[graph.ops[earlier].output].uses, routes);
         });
}

}  // namespace

bool is_saved_gemm(const Operator& op, const Block& block, const Graph& graph) {
  if (op.kind != OpKind::Linear) return op.attends() || op.kind == OpKind::Indexer;
  return !graph.has_experts() || std::ranges::none_of(block.ops, [&](int other) {
    return graph.ops[other].attends() && graph.ops[other].output == op.inputs[0];
  });
}

bool feeds_overlapped_gemm(const Operator& op, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const auto is_split_gemm = [&](Use use) {
    return graph.ops[use.op].kind == OpKind::Linear && !graph.is_router(graph.ops[use.op]);
  };
  return op.is_norm() && graph.tensors[op.output].has_gradient() &&
         std::ranges::any_of(graph.tensors[op.output].uses, is_split_gemm) &&
         overlaps_tp(emitter.plan);
}

bool is_dropped_module(SelectiveKind kind, int index, const Block& block, const Graph& graph) {
  const Operator& op = graph.ops[index];
  return (is_unfused_norm(op, block, graph) && graph.is_kept(op.output)) ||
         (kind == SelectiveKind::NormsAndExperts && is_of_expert_block(index, block, graph));
}

}  // namespace tp_plan
