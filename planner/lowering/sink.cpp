#include "planner/lowering/sink.hpp"

#include "planner/lowering/reshard.hpp"

namespace tp_plan {
namespace {

/// An expert's inner features are split: the last dimension of its last matrix, else the middle.
TensorLayout expert_layout(const Graph& graph, int tensor, DType dtype) {
  const bool is_down = graph.ops[graph.tensors[tensor].uses[0].op].inputs.back() == tensor;
  return {dtype,
          graph.shape_of(graph.tensors[tensor].dims),
          {{}, split_on(0), split_on(is_down ? 2 : 1)},
          true};
}

}  // namespace

void Sink::convert(const Operand& from, const Operand& into) { lower_reshard(from, into, *this); }

TensorLayout Sink::value_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  if (described.of_experts) return expert_layout(graph, tensor, plan.workload.dtype);
  DType dtype = described.holds_ids() ? DType::Int32 : plan.workload.dtype;
  if (described.dims.empty()) dtype = DType::Fp32;  // the loss
  return {dtype, graph.shape_of(described.dims), as_stored(sharding)};
}

TensorLayout Sink::gradient_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  if (described.of_experts) return expert_layout(graph, tensor, DType::Fp32);
  return {described.role == TensorRole::Parameter ? DType::Fp32 : plan.workload.dtype,
          graph.shape_of(described.dims), gradient_sharding(sharding)};
}

}  // namespace tp_plan
