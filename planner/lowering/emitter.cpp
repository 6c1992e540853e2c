#include "planner/lowering/emitter.hpp"

#include <algorithm>
#include <numeric>

#include "core/arithmetic.hpp"
#include "planner/lowering/mixed_precision.hpp"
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

/// Logits that are made chunk by chunk keep their shape, and take the room of one chunk.
TensorLayout in_chunks(TensorLayout layout, int tensor, const Emitter& emitter) {
  const Graph& graph = emitter.graph;
  const auto is_scored = [&](Use use) { return graph.ops[use.op].is_loss() && use.input == 0; };
  if (emitter.traits.own_backend ||
      (emitter.traits.loss_chunks == 1 && !emitter.plan.workload.chunked_loss))
    return layout;
  // A soft cap on the logits is applied to each chunk too.
  const auto is_capped = [&](Use use) {
    const Operator& op = graph.ops[use.op];
    return op.kind == OpKind::Activation &&
           std::ranges::any_of(graph.tensors[op.output].uses, is_scored);
  };
  const std::vector<Use>& uses = graph.tensors[tensor].uses;
  if (std::ranges::any_of(uses, is_scored) ||
      (emitter.plan.workload.chunked_loss && std::ranges::any_of(uses, is_capped)))
    layout.packed_bits = static_cast<float>(8 * bytes_per_element(layout.dtype)) /
                         static_cast<float>(emitter.loss_chunks());
  return layout;
}

}  // namespace

Emitter::Emitter(const Plan& plan, const LoweringOptions& options)
    : plan(plan),
      graph(plan.graph),
      mesh(plan.layout.mesh()),
      options(options),
      traits(plan.target->traits),
      is_fp32_(fp32_activations(plan)) {}

int Emitter::loss_chunks() const {
  constexpr std::int64_t kMostChunks = 4096;
  const std::int64_t tokens = plan.workload.seq_len / plan.layout.cp;
  if (traits.own_backend || !plan.workload.chunked_loss ||
      graph.loss().kind != OpKind::CrossEntropy)
    return static_cast<int>(std::gcd(tokens, traits.loss_chunks));
  const std::int64_t words = graph.input_shape(graph.loss(), 0).back();
  const std::int64_t chunks =
      traits.loss_tile_tokens == 0
          ? ceil_div(
                words,
                graph.shape_of(graph.tensors[graph.blocks[graph.loss().block].input].dims).back())
          : ceil_div(tokens * plan.micro_batch(), traits.loss_tile_tokens) *
                ceil_div(words, traits.loss_tile_words);
  return static_cast<int>(std::min(chunks, kMostChunks));
}

void Emitter::convert(const Operand& from, const Operand& into) {
  lower_reshard(from, into, *this);
}

TensorLayout Emitter::value_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  DType dtype = described.holds_ids() ? DType::Int32 : activation_dtype(tensor);
  if (is_kept_in_fp8(graph, plan.workload, traits, tensor)) dtype = DType::Fp8;
  if (described.dims.empty() || described.selects) dtype = DType::Fp32;  // a loss, or choices
  TensorLayout layout = described.of_experts ? expert_layout(graph, tensor, dtype)
                                             : TensorLayout{dtype, graph.shape_of(described.dims),
                                                            as_stored(sharding)};
  if (described.role == TensorRole::Parameter)
    layout.packed_bits = weight_storage(plan, tensor).packed_bits;
  return in_chunks(layout, tensor, *this);
}

std::optional<DType> Emitter::gemm_dtype(const Operator& op) const {
  for (const int tensor : op.inputs) {
    if (graph.tensors[tensor].role != TensorRole::Parameter) continue;
    if (const std::optional<DType> dtype = weight_storage(plan, tensor).gemm_dtype) return dtype;
  }
  return std::nullopt;
}

TensorLayout Emitter::gradient_layout(int tensor, const Sharding& sharding) const {
  const Tensor& described = graph.tensors[tensor];
  if (described.of_experts) return expert_layout(graph, tensor, parameter_gradient_dtype());
  return in_chunks({described.role == TensorRole::Parameter ? parameter_gradient_dtype()
                                                            : activation_dtype(tensor),
                    graph.shape_of(described.dims), gradient_sharding(sharding)},
                   tensor, *this);
}

}  // namespace tp_plan
