#include "planner/chunked_operators.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// Walks back from the losses through sums and activations, such as an adapter's and a soft cap, to
/// the GEMMs that widen the tokens to the classes.
std::vector<int> scoring_operators(const Graph& graph) {
  std::vector<int> ops;
  const auto is_scored = [&](Use use) {
    return graph.ops[use.op].kind != OpKind::Linear && std::ranges::count(ops, use.op) > 0;
  };
  for (const int index : graph.blocks[graph.loss().block].ops | std::views::reverse) {
    const Operator& op = graph.ops[index];
    if (op.is_loss() || std::ranges::any_of(graph.tensors[op.output].uses, is_scored))
      ops.push_back(index);
  }
  std::ranges::reverse(ops);
  return ops;
}

std::string_view chunking_fault(const Graph& graph, const Operator& op,
                                const std::vector<int>& ops) {
  if (op.kind != OpKind::CrossEntropy && op.kind != OpKind::Linear && op.kind != OpKind::Add &&
      op.kind != OpKind::Activation)
    return "is neither linear, add, activation nor cross_entropy";
  if (op.dropout > 0) return "has dropout";
  const auto has_one_sequence = [&](int tensor) {
    const Tensor& each = graph.tensors[tensor];
    return each.role == TensorRole::Parameter || std::ranges::count(each.dims, kSeqDim) == 1;
  };
  if (!std::ranges::all_of(op.inputs, has_one_sequence))
    return "has an input without a sequence to cut";
  const auto is_inside = [&](Use use) { return std::ranges::count(ops, use.op) > 0; };
  return std::ranges::all_of(graph.tensors[op.output].uses, is_inside)
             ? ""
             : "is read by other operators too";
}

}  // namespace

std::string chunked_loss_obstacle(const Graph& graph) {
  const std::vector<int> ops = scoring_operators(graph);
  for (const int index : ops | std::views::reverse) {
    const Operator& op = graph.ops[index];
    if (const std::string_view fault = chunking_fault(graph, op, ops); !fault.empty())
      return fmt::format("the loss cannot be chunked, as {} {}", graph.full_name(op.output), fault);
  }
  const auto is_gemm = [&](int index) { return graph.ops[index].kind == OpKind::Linear; };
  return std::ranges::any_of(ops, is_gemm)
             ? ""
             : "the loss cannot be chunked, as no linear operator of its block makes the logits";
}

std::vector<int> chunked_operators(const Graph& graph, const Workload& workload,
                                   const Traits& traits) {
  if (!workload.chunked_loss || workload.inference || !traits.own_backend) return {};
  return scoring_operators(graph);
}

bool is_made_in_chunks(const Graph& graph, const Workload& workload, const Traits& traits,
                       int tensor) {
  return graph.tensors[tensor].block == graph.loss().block &&
         std::ranges::any_of(chunked_operators(graph, workload, traits),
                             [&](int op) { return graph.ops[op].output == tensor; });
}

}  // namespace tp_plan
