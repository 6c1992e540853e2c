#pragma once

#include <span>

#include "planner/search/node_queue.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/expert_bounds.hpp"
#include "planner/search/training/recompute_bound.hpp"

namespace tp_plan {

/// The layouts that one search node stands for, in ascending order of cp.
using Layouts = std::span<const Layout>;

/// What is known of the plans below a search node.
struct Floor {
  double work_s = 0;  // of one micro-batch, summed over the ranks of cp
  Redundancy redundancy{};
  std::optional<ExpertDemand> experts{};
  // These three are summed likewise.
  double repeated_s = 0;          // what full recomputation adds, as far as that is known
  double hidden_s = 0;            // what pairs of passes have taken off the work
  double host_wait_s = INFINITY;  // the most of the work in which ZeRO's traffic hinders nothing
  Variant* variant = nullptr;     // if the times are its own
};

/// A variant's time for a micro-batch without its experts, summed over the ranks of cp.
struct Rest {
  double work_s = 0;
  double repeated_s = 0;
  Redundancy redundancy{};

  [[nodiscard]] Floor beside(const ExpertDemand& experts, int cp) const;
};

/// Puts the bounds on work, memory and experts together, for the layouts that one node stands for.
class LayoutBounds {
 public:
  /// All of these must outlive it.
  LayoutBounds(const SearchRequest& request, const MemoryBound& memory, RecomputeBound& recompute,
               ExpertBounds& experts, ZeroChoices& zeros, const NodeQueue& nodes);

  /// The lowest bound on the step time among the layouts that could still rank; infinite if none
  /// could.
  double least(Layouts layouts, const Floor& floor);
  /// The same bound on the best mesh of experts.
  double least_with_experts(Layouts layouts, const Floor& floor, const Rest& rest);

  /// The bound for one layout under one form of ZeRO, whether it could rank or not.
  double least(const Layout& layout, const Floor& floor, const StateDemand& state);

  /// The demand on one rank.
  [[nodiscard]] Demand demand_of(const Layout& layout, const Floor& floor,
                                 const StateDemand& state) const;

 private:
  double lower_to(double bound_s, const Layout& layout, const Floor& floor);

  const SearchRequest& request_;
  const MemoryBound& memory_;
  RecomputeBound& recompute_;
  ExpertBounds& experts_;
  ZeroChoices& zeros_;
  const NodeQueue& nodes_;
  PipelineFill fill_;
  bool has_experts_;
  double hindering_;
};

}  // namespace tp_plan
