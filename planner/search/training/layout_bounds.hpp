#pragma once

#include <span>

#include "planner/search/node_queue.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/expert_bounds.hpp"
#include "planner/search/training/recompute_bound.hpp"

namespace tp_plan {

/// The layouts that one search node stands for, in ascending order of cp.
using Layouts = std::span<const Layout>;

/// Puts the bounds on work, memory and experts together, for the layouts that one node stands for.
class LayoutBounds {
 public:
  /// All of these must outlive it. Without `has_floors`, ZeRO's traffic is not counted.
  LayoutBounds(const SearchRequest& request, const MemoryBound& memory, RecomputeBound& recompute,
               ExpertBounds& experts, const NodeQueue& nodes, bool has_floors);

  /// The lowest bound on the step time among the layouts that could still rank; infinite if none
  /// could. `work_s` is the time of one micro-batch, summed over the ranks of cp.
  double least(Layouts layouts, double work_s, const std::optional<ExpertDemand>& experts = {});
  /// The same bound on the best mesh of experts. `rest_s` is the work without the experts.
  double least_with_experts(Layouts layouts, double rest_s);

  /// Here `work_s` is the time of one rank, not the sum over cp.
  [[nodiscard]] Demand demand_of(const Layout& layout, double work_s,
                                 const ExpertDemand& experts) const;

 private:
  double lower_to(double bound_s, const Layout& layout, const Demand& demand);
  double lower_to(double bound_s, const Layout& layout, double work_s, const ExpertDemand& experts);

  const SearchRequest& request_;
  const MemoryBound& memory_;
  RecomputeBound& recompute_;
  ExpertBounds& experts_;
  const NodeQueue& nodes_;
  PipelineFill fill_;
  bool counts_traffic_;
};

}  // namespace tp_plan
