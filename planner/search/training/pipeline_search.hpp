#pragma once

#include "planner/search/layouts.hpp"
#include "planner/search/training/cut_search.hpp"
#include "planner/search/training/layout_bounds.hpp"

namespace tp_plan {

/// The search nodes that follow once strategies and a grid are known. They choose a form of ZeRO,
/// and then a schedule.
class PipelineSearch {
 public:
  /// All arguments must outlive it.
  PipelineSearch(const SearchRequest& request, Hardware& hardware, RecomputeBound& recompute,
                 ZeroChoices& zeros, LayoutBounds& bounds, NodeQueue& nodes, CutSearch& cuts)
      : request_(request),
        fill_(request),
        hardware_(hardware),
        recompute_(recompute),
        zeros_(zeros),
        bounds_(bounds),
        nodes_(nodes),
        cuts_(cuts),
        states_(request.workload),
        levels_(recompute_levels(request.pins.recompute, request.target, false)) {}

  /// `grid` has the variant's cp and mesh of experts.
  void add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid,
                        const Floor& floor);

 private:
  /// An arrangement's schedules that have not been cut yet.
  struct Schedules;
  struct Waiting;

  void add_arrangement(const std::shared_ptr<Variant>& variant, StateProfiles::Known& states,
                       Layout layout, Demand demand);
  void add_schedules(const std::shared_ptr<Schedules>& schedules);
  void add_next_schedule(const std::shared_ptr<Schedules>& schedules);
  void add_cuts(const std::shared_ptr<Schedules>& schedules, const Waiting& waiting);

  /// The bound that counts recomputation as if layers could be divided.
  double divided_bound(const Schedules& schedules, const Layout& layout, Overlap overlap,
                       bool keeps_headroom);
  double whole_layers_bound(Schedules& schedules, const Layout& layout, Overlap overlap,
                            bool keeps_headroom);
  double slowest_seconds(const Schedules& schedules, Overlap overlap, bool folds,
                         std::span<const double> room);

  const SearchRequest& request_;
  PipelineFill fill_;
  Hardware& hardware_;
  RecomputeBound& recompute_;
  ZeroChoices& zeros_;
  LayoutBounds& bounds_;
  NodeQueue& nodes_;
  CutSearch& cuts_;
  StateProfiles states_;
  std::vector<Recompute> levels_;
};

}  // namespace tp_plan
