#include "planner/lowering/sink.hpp"

#include "planner/lowering/reshard.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

TensorLayout expert_layout(const Graph& graph, int tensor, DType dtype) {
  return {dtype,
          graph.shape_of(graph.tensors[tensor].dims),
          {{}, split_on(0), split_on(graph.expert_inner_dim(tensor))},
          true};
}

}  // namespace

void Sink::convert(const Operand& from, const Operand& into) { lower_reshard(from, into, *this); }

TensorLayout Sink::value_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  DType dtype = described.holds_ids() ? DType::Int32 : plan.workload.dtype;
  if (described.dims.empty()) dtype = DType::Fp32;  // the loss
  TensorLayout layout = described.of_experts ? expert_layout(graph, tensor, dtype)
                                             : TensorLayout{dtype, graph.shape_of(described.dims),
                                                            as_stored(sharding)};
  if (described.role == TensorRole::Parameter)
    layout.packed_bits = weight_storage(plan, tensor).packed_bits;
  return layout;
}

bool Sink::multiplies_in_fp8(const Operator& op) const {
  return std::ranges::any_of(op.inputs, [&](int tensor) {
    return graph.tensors[tensor].role == TensorRole::Parameter &&
           weight_storage(plan, tensor).fp8_products;
  });
}

TensorLayout Sink::gradient_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  if (described.of_experts) return expert_layout(graph, tensor, parameter_gradient_dtype());
  return {
      described.role == TensorRole::Parameter ? parameter_gradient_dtype() : plan.workload.dtype,
      graph.shape_of(described.dims), gradient_sharding(sharding)};
}

}  // namespace tp_plan
