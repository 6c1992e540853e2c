#include "planner/obstacles.hpp"

#include <fmt/format.h>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "models/drafting.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/module_rules.hpp"

namespace tp_plan {

std::string context_obstacle(const Graph& graph, std::int64_t seq_len, const Layout& layout) {
  if (layout.cp == 1) return "";
  const bool is_ring = layout.cp_exchange == ContextExchange::Ring;
  for (const Operator& op : graph.ops) {
    const Dims dims = factor_dims(op.rule);
    const int seq = dims.index_of(kSeqDim);
    const bool exchanges = op.reads_other_tokens() || op.is_loss();
    if (seq < 0 && op.is_loss()) return "the loss has no sequence to split";
    if (op.attends() &&
        (graph.key_dim(op) != kSeqDim || !graph.tensors[op.output].dims.contains(kSeqDim)))
      return graph.full_name(op.output) + " attends over other tokens than those of seq";
    if (std::ranges::count(dims, kSeqDim) > 1 ||
        (seq >= 0 && !exchanges && op.rule.factors[seq].kind != FactorKind::Free))
      return graph.full_name(op.output) +
             " mixes positions, and cannot exchange them between ranks";
    if (is_ring && op.attends() && seq != 0)
      return "a ring needs seq as the first dimension of " + graph.full_name(op.output);
  }
  if (is_ring && seq_len % (std::int64_t{2} * layout.cp) != 0)
    return fmt::format("a ring of {} needs a sequence length that is a multiple of {}", layout.cp,
                       2 * layout.cp);
  return seq_len < layout.cp ? "the sequence has fewer tokens than that" : "";
}

std::string expert_obstacle(const Graph& graph, const Layout& layout) {
  const std::int64_t ranks = std::int64_t{layout.ep} * layout.expert_tp;
  if (!graph.has_experts()) return ranks > 1 ? "the model has no experts" : "";
  if (layout.stage_size() % ranks != 0)
    return fmt::format("ep × expert-tp = {} does not divide a stage's {} devices", ranks,
                       layout.stage_size());
  for (const Operator& op : graph.ops) {
    if (op.kind != OpKind::Experts) continue;
    const Shape matrices = graph.shape_of(graph.tensors[op.inputs[kFirstExpertMatrix]].dims);
    if (layout.ep > matrices[0]) return fmt::format("ep is more than the {} experts", matrices[0]);
    if (layout.expert_tp > matrices[1])
      return fmt::format("expert-tp is more than an expert's {} inner features", matrices[1]);
    const auto& attributes = op.as<ExpertsAttributes>();
    if (layout.expert_tp > 1 && (attributes.adapts_up || attributes.adapts_down))
      return "expert-tp cannot split experts that have adapters; use ep";
  }
  return "";
}

std::string serving_obstacle(const Graph& graph, const Layout& layout) {
  if (layout.cp > 1 || layout.zero > 0 || layout.recompute() != Recompute::None ||
      layout.schedule != Schedule::OneFOneB)
    return "inference has no cp, ZeRO, recomputation or schedule";
  if (graph.has_experts() && std::int64_t{layout.ep} * layout.expert_tp % layout.tp() != 0)
    return fmt::format("in inference, ep × expert-tp must be a multiple of tp, which is {}",
                       layout.tp());
  return expert_obstacle(graph, layout);
}

namespace {

/// Ulysses on a model of transformers repeats the KV heads until each rank has one.
bool repeats_kv_heads(const Plan& plan, const Operator& op) {
  if (!plan.target->traits.eager_modules || op.kind != OpKind::Attention) return false;
  const Shape query = plan.graph.input_shape(op, 0);
  const int cp = plan.layout.cp;
  return plan.layout.tp() == 1 && query.size() == 5 && cp % query[2] == 0 &&
         query[2] * query[3] % cp == 0;
}

}  // namespace

std::string plan_obstacle(const Plan& plan) {
  const Graph& graph = plan.graph;
  const Layout& layout = plan.layout;
  if (layout.pipelines_inside && !plan.target->traits.pipelines_inside &&
      (layout.cp > 1 || graph.has_experts()))
    return "context parallelism and experts need a stage's ranks to be consecutive";
  if (plan.workload.inference) {
    for (int index = 0; index < length(graph.tensors); ++index) {
      if (graph.tensors[index].has_sharding() &&
          splits_tokens(plan, graph.tensors[index].dims, plan.tensor_shardings[index].sharding))
        return fmt::format("in inference, tp cannot split the tokens of {}",
                           graph.full_name(index));
    }
    if (layout.chunks.back().layers <= drafting_layers(graph))
      return "the layers of multi-token prediction must be on the last stage, with the head";
    return serving_obstacle(graph, layout);
  }
  std::string obstacle = expert_obstacle(graph, layout);
  if (obstacle.empty() && plan.workload.chunked_loss && plan.target->traits.own_backend)
    obstacle = chunked_loss_obstacle(graph);
  if (obstacle.empty() && plan.target->traits.wraps_module) obstacle = fsdp_obstacle(plan);
  if (obstacle.empty()) obstacle = context_obstacle(graph, plan.workload.seq_len, layout);
  if (!obstacle.empty() || layout.cp == 1) return obstacle;
  const Mesh mesh = layout.mesh();
  for (int index = 0; index < length(graph.ops); ++index) {
    const Operator& op = graph.ops[index];
    const Shape factors = graph.shape_of(factor_dims(op.rule));
    const Strategy& strategy = plan.strategies[index];
    if (has_empty_shards(factors, strategy, mesh) ||
        has_empty_shards(graph.shape_of(graph.tensors[op.output].dims),
                         plan.tensor_shardings[op.output].sharding, mesh))
      return "the sequence has too few tokens for cp and tp";
    if (exchanges_heads(op, layout) && !repeats_kv_heads(plan, op) &&
        exchanged_dim(graph.shape_of(graph.tensors[op.output].dims), strategy, mesh, layout.cp) < 0)
      return fmt::format(
          "an all-to-all must share out either the key heads or the heads of a group, and a tp "
          "rank has too few for {} ways; {}",
          layout.cp,
          op.recurs() ? "a recurrence has no other exchange" : "--cp-exchange ring needs none");
  }
  return "";
}

bool exchanges_heads(const Operator& op, const Layout& layout) {
  return layout.cp > 1 && (op.recurs() || (op.attends() && !op.is_sparse() &&
                                           layout.cp_exchange == ContextExchange::AllToAll));
}

int exchanged_dim(const Shape& query, const Sharding& sharding, const Mesh& mesh, int cp) {
  int uneven = -1;
  for (int dim = 2; dim + 1 < query.size(); ++dim) {
    const std::int64_t tp_shards = mesh.size_of(axes_with(sharding, split_on(dim)));
    if (query[dim] % (tp_shards * cp) == 0) return dim;
    if (uneven < 0 && tp_shards == 1 && query[dim] > cp) uneven = dim;
  }
  return uneven;
}

}  // namespace tp_plan
