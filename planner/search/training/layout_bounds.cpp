#include "planner/search/training/layout_bounds.hpp"

#include <algorithm>
#include <cmath>

#include "cost/frameworks/target.hpp"
#include "planner/search/strategies/inner_search.hpp"

namespace tp_plan {

LayoutBounds::LayoutBounds(const SearchRequest& request, const MemoryBound& memory,
                           RecomputeBound& recompute, ExpertBounds& experts, const NodeQueue& nodes,
                           bool has_floors)
    : request_(request),
      memory_(memory),
      recompute_(recompute),
      experts_(experts),
      nodes_(nodes),
      fill_(request),
      counts_traffic_(has_floors && request.graph.has_experts() &&
                      request.target->traits.own_backend &&
                      request.workload.offload != Offload::All) {}

Demand LayoutBounds::demand_of(const Layout& layout, double work_s,
                               const ExpertDemand& experts) const {
  return {.work_s = work_s,
          .state_bytes = memory_.least_layer_state_bytes(layout),
          .extra_bytes = experts.added_bytes,
          .scratch_bytes = experts.rows_bytes - experts.kept_bytes,
          .redone_bytes = experts.kept_bytes,
          .redone_s = experts.exposed_s};
}

/// The layout's bound, if that is below `bound_s` and could still rank; or else `bound_s`.
double LayoutBounds::lower_to(double bound_s, const Layout& layout, const Demand& demand) {
  const auto matters = [&](double seconds) {
    return seconds < bound_s && nodes_.is_open(seconds, {layout, request_.pins.sequence_parallel});
  };
  if (!matters(least_step_seconds(layout, demand.work_s, fill_))) return bound_s;
  const double seconds =
      least_step_seconds(layout, demand.work_s, fill_,
                         demand.work_s > 0 ? recompute_.least_stage_seconds(layout, demand) : 0);
  return matters(seconds) ? seconds : bound_s;
}

/// The same for one mesh of experts. It tries each form of ZeRO, which saves memory only at the
/// price of its traffic.
double LayoutBounds::lower_to(double bound_s, const Layout& layout, double work_s,
                              const ExpertDemand& experts) {
  if (layout.stage_size() % (experts.ep * experts.expert_tp) != 0) return bound_s;
  const Demand plain = demand_of(layout, work_s, experts);
  if (!counts_traffic_) return lower_to(bound_s, layout, plain);
  if (least_step_seconds(layout, work_s, fill_) >= bound_s) return bound_s;
  for (const ExpertState& state : experts_.states(layout, experts)) {
    Demand demand = plain;
    demand.state_bytes += state.unshared_bytes;
    demand.gathered_bytes = state.gathered_bytes;
    demand.layer_bytes = state.layer_bytes;
    const double traffic_s = least_step_seconds(layout, state.traffic_s, fill_);
    if (traffic_s < bound_s) bound_s = std::max(traffic_s, lower_to(bound_s, layout, demand));
  }
  return bound_s;
}

double LayoutBounds::least(Layouts layouts, double work_s,
                           const std::optional<ExpertDemand>& experts) {
  double bound_s = INFINITY;
  for (const Layout& layout : layouts) {
    const double own_s = work_s / layout.cp;
    bound_s = experts ? lower_to(bound_s, layout, own_s, *experts)
                      : lower_to(bound_s, layout, demand_of(layout, own_s, {}));
  }
  return bound_s;
}

double LayoutBounds::least_with_experts(Layouts layouts, double rest_s) {
  double bound_s = INFINITY;
  for (const Layout& layout : layouts) {
    for (const ExpertDemand& experts :
         experts_.demands(layout, micro_batch_of(layout, request_.workload)))
      bound_s =
          lower_to(bound_s, layout, kFloorMargin * experts.beside(rest_s / layout.cp), experts);
  }
  return bound_s;
}

}  // namespace tp_plan
