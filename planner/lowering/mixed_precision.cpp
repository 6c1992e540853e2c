#include "planner/lowering/mixed_precision.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/lowering/trained_state.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

bool yields_fp32(const Plan& plan, const Operator& op, const std::vector<bool>& is_wide) {
  const auto is_wide_input = [&](int tensor) {
    return plan.graph.tensors[tensor].role == TensorRole::Parameter ? is_seen_in_fp32(plan, tensor)
                                                                    : is_wide[tensor];
  };
  switch (op.kind) {
    case OpKind::Linear:
      // A quantised module returns the type that it was given.
      if (weight_storage(plan, op.inputs[1]).packed_bits > 0) return is_wide[op.inputs[0]];
      return multiplies_in_fp32(plan, op.inputs[1]);
    case OpKind::Experts: return is_wide[op.inputs[0]];
    case OpKind::LayerNorm:
      return plan.target->traits.autocasts || std::ranges::any_of(op.inputs, is_wide_input);
    case OpKind::Add:
      // PEFT casts the sum with an adapter back to the type of the module that it adapts.
      if (plan.graph.tensors[op.output].name.ends_with(".adapted")) return is_wide[op.inputs[0]];
      return std::ranges::any_of(op.inputs, is_wide_input);
    case OpKind::Embedding:
    case OpKind::RmsNorm:
    case OpKind::Activation: return std::ranges::any_of(op.inputs, is_wide_input);
    default: return false;
  }
}

}  // namespace

bool is_seen_in_fp32(const Plan& plan, int parameter) {
  const Traits& traits = plan.target->traits;
  const Tensor& tensor = plan.graph.tensors[parameter];
  if (traits.mixes_shards && !(tensor.is_adapter && traits.flat_parameters)) return false;
  if (!traits.fp32_parameters || !is_half(plan.workload.dtype)) return false;
  if (!tensor.frozen)
    return TrainedState(plan.graph, plan.workload, traits, tensor).is_fp32_parameter;
  return traits.upcasts_unpacked && weight_storage(plan, parameter).packed_bits == 0;
}

bool is_kept_in_fp8(const Graph& graph, const Workload& workload, const Traits& traits, int index) {
  if (!traits.keeps_quantised || !workload.quantised) return false;
  const Tensor& tensor = graph.tensors[index];
  const auto is_quantised_gemm = [&](Use use) {
    const Operator& op = graph.ops[use.op];
    const auto is_weight = [&](const Tensor& each) {
      return !each.is_adapter && is_hidden_matrix(graph, each);
    };
    return op.kind == OpKind::Linear && use.input == 0 && is_weight(graph.tensors[op.inputs[1]]);
  };
  if (tensor.role != TensorRole::Activation || tensor.uses.empty() ||
      !std::ranges::all_of(tensor.uses, is_quantised_gemm))
    return false;
  const Operator& maker = *std::ranges::find(graph.ops, index, &Operator::output);
  return maker.is_norm() || maker.kind == OpKind::Activation;
}

std::vector<bool> fp32_activations(const Plan& plan) {
  if (!plan.target->traits.fp32_parameters || !is_half(plan.workload.dtype)) return {};
  const Graph& graph = plan.graph;
  std::vector<bool> is_wide(graph.tensors.size());
  bool is_stream_wide = false;
  for (const int index : graph.blocks_in_order()) {
    const Block& block = graph.blocks[index];
    if (block.input >= 0) is_wide[block.input] = is_stream_wide;
    for (const int op : block.ops)
      is_wide[graph.ops[op].output] = yields_fp32(plan, graph.ops[op], is_wide);
    // One buffer holds a layer's output and the next one's input, so the embedding decides for all.
    if (block.input < 0) is_stream_wide = is_wide[block.output];
    is_wide[block.output] = is_stream_wide;
  }
  return is_wide;
}

}  // namespace tp_plan
