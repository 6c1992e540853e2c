#include "planner/search/training/layout_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "cost/frameworks/overheads.hpp"
#include "planner/search/strategies/inner_search.hpp"

namespace tp_plan {

Floor Rest::beside(const ExpertDemand& experts, int cp) const {
  const double own_s = work_s / cp;
  return {.work_s = kFloorMargin * experts.beside(own_s) * cp,
          .redundancy = redundancy,
          .experts = experts,
          .repeated_s = kFloorMargin * (repeated_s + (experts.forward_s * cp)),
          .hidden_s = kFloorMargin * experts.hidden_beside(own_s) * cp,
          .host_wait_s = (experts.beside(own_s) - own_s - experts.seconds) * cp};
}

LayoutBounds::LayoutBounds(const SearchRequest& request, const MemoryBound& memory,
                           RecomputeBound& recompute, ExpertBounds& experts, ZeroChoices& zeros,
                           const NodeQueue& nodes)
    : request_(request),
      memory_(memory),
      recompute_(recompute),
      experts_(experts),
      zeros_(zeros),
      nodes_(nodes),
      fill_(request),
      has_experts_(request.graph.has_experts()),
      hindering_(Overheads(request.platform(), false).hindering_share(Purpose::Layers)) {}

Demand LayoutBounds::demand_of(const Layout& layout, const Floor& floor,
                               const StateDemand& state) const {
  const ExpertDemand experts = floor.experts.value_or(ExpertDemand{});
  const double copies = floor.redundancy.state - 1;
  const double hindered_s =
      std::max(0.0, (hindering_ * state.traffic_s) - (floor.host_wait_s / layout.cp));
  const double hidden_s = floor.hidden_s / layout.cp;
  return {.work_s = (floor.work_s / layout.cp) + hindered_s + (state.allows_pairs ? 0 : hidden_s),
          .state_bytes = state.bytes + (copies * state.dense_bytes),
          .extra_bytes = experts.added_bytes,
          .scratch_bytes = experts.rows_bytes - experts.kept_bytes,
          .gathered_bytes = state.gathered_bytes,
          .redone_bytes = experts.kept_bytes,
          .redone_s = experts.exposed_s,
          .layer_bytes = state.layer_bytes + (copies * state.dense_layer_bytes),
          .hidden_s = state.allows_pairs ? hidden_s : 0,
          .repeated_s = floor.repeated_s / layout.cp,
          .redundancy = floor.redundancy,
          .variant = floor.variant};
}

double LayoutBounds::least(const Layout& layout, const Floor& floor, const StateDemand& state) {
  const Demand demand = demand_of(layout, floor, state);
  const double least_s =
      least_step_seconds(layout, std::max(demand.work_s, state.traffic_s), fill_);
  if (demand.work_s <= 0) return least_s;
  return nodes_.lowest_wanted(least_s, [&](bool keeps_headroom) {
    return std::max(least_s, least_step_seconds(
                                 layout, demand.work_s, fill_,
                                 recompute_.least_stage_seconds(layout, demand, keeps_headroom)));
  });
}

/// The layout's bound, if that is below `bound_s` and could still rank; or else `bound_s`. It tries
/// each form of ZeRO, which saves memory only at the price of its traffic.
double LayoutBounds::lower_to(double bound_s, const Layout& layout, const Floor& floor) {
  const auto matters = [&](double seconds) {
    return seconds < bound_s && nodes_.is_open(seconds, {layout, request_.pins.sequence_parallel});
  };
  const ExpertDemand mesh = floor.experts.value_or(ExpertDemand{});
  if (layout.stage_size() % (mesh.ep * mesh.expert_tp) != 0 ||
      !matters(least_step_seconds(layout, floor.work_s / layout.cp, fill_)))
    return bound_s;
  const auto lower_with = [&](const StateDemand& state) {
    if (!matters(least_step_seconds(layout, state.traffic_s, fill_))) return;
    if (const double seconds = least(layout, floor, state); matters(seconds)) bound_s = seconds;
  };
  if (has_experts_ && !floor.experts) {
    lower_with({memory_.state().least_layer_bytes(layout)});
  } else {
    std::ranges::for_each(zeros_.of(layout, mesh.ep, mesh.expert_tp).best, lower_with);
  }
  return bound_s;
}

double LayoutBounds::least(Layouts layouts, const Floor& floor) {
  double bound_s = INFINITY;
  for (const Layout& layout : layouts) bound_s = lower_to(bound_s, layout, floor);
  return bound_s;
}

double LayoutBounds::least_with_experts(Layouts layouts, const Floor& floor, const Rest& rest) {
  double bound_s = INFINITY;
  for (const Layout& layout : layouts) {
    if (lower_to(bound_s, layout, floor) == bound_s) continue;
    for (const ExpertDemand& experts :
         experts_.demands(layout, micro_batch_of(layout, request_.workload))) {
      bound_s = lower_to(bound_s, layout, rest.beside(experts, layout.cp));
    }
  }
  return bound_s;
}

}  // namespace tp_plan
