#include "planner/search/expert_bounds.hpp"

#include "core/arithmetic.hpp"
#include "planner/search/term_prices.hpp"

namespace tp_plan {

ExpertBounds::ExpertBounds(const SearchRequest& request, const Cluster& cluster)
    : seq_len_(request.workload.seq_len),
      plan_(empty_plan(request.graph, cluster, request.workload, {})) {
  plan_.graph.dims[kSeqDim].size = 1;
}

Cost ExpertBounds::added(const Layout& layout, int micro_batch) {
  const int token_shards = layout.cp * layout.tp();
  const Cost own = least(micro_batch, token_shards, layout.ep, layout.expert_tp);
  const Cost local = least(micro_batch, token_shards, 1, 1);
  return {own.seconds - local.seconds, own.bytes - local.bytes};
}

Cost ExpertBounds::least(int micro_batch, int token_shards, int ep, int expert_tp) {
  const auto [known, is_new] = known_.try_emplace({micro_batch, token_shards, ep, expert_tp});
  if (!is_new) return known->second;
  // Experts see only how many tokens a rank has, so here each is a sample of its own.
  plan_.layout = {.dp = ep * expert_tp, .tp_axes = {}, .ep = ep, .expert_tp = expert_tp};
  Graph& graph = plan_.graph;
  for (int index = 0; index < length(graph.ops); ++index) {
    if (graph.ops[index].kind != OpKind::Experts) continue;
    const Dims dims = factor_dims(graph.ops[index].rule);
    graph.dims[kBatchDim].size =
        plan_.layout.dp *
        ceil_div(micro_batch * (dims.contains(kSeqDim) ? seq_len_ : 1), token_shards);
    const Cost cost = TermPrices(plan_, Pass::Training, plan_.layout.micro_batches)
                          .operation(index, data_placements(plan_.layout, dims));
    // Of up to five exchanges, nothing hides the two of forward.
    known->second +=
        {std::max(cost.seconds - (cost.communication_s * 3 / 5), cost.communication_s), cost.bytes};
  }
  return known->second;
}

}  // namespace tp_plan
