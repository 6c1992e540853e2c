#pragma once

#include <array>
#include <functional>
#include <map>
#include <set>

#include "planner/search/training/layout_bounds.hpp"
#include "planner/search/training/pipeline_search.hpp"

namespace tp_plan {

/// The search nodes that lead from a choice of strategies to a grid of devices. In order, they
/// choose cp, the mesh of experts, and dp and pp.
class GridSearch {
 public:
  /// All arguments must outlive it. `has_floors` allows lower bounds that are scaled from another
  /// size of work: see kFloorMargin.
  GridSearch(const SearchRequest& request, Hardware& hardware, ExpertBounds& experts,
             const RecomputeBound& recompute, LayoutBounds& bounds, NodeQueue& nodes,
             PipelineSearch& pipelines, bool has_floors)
      : request_(request),
        hardware_(hardware),
        experts_(experts),
        recompute_(recompute),
        bounds_(bounds),
        nodes_(nodes),
        pipelines_(pipelines),
        has_floors_(has_floors),
        fill_(request) {}

  /// Starts on a new set of layouts. `stage_sizes` lists the sizes of their stages for each tp.
  void start_over(std::map<int, std::set<int>> stage_sizes) {
    stage_sizes_ = std::move(stage_sizes);
    expert_demands_.clear();
  }

  /// Queues a node for several layouts, as long as any of them could rank.
  void add_node(Bound bound, Layouts layouts, const Floor& floor,
                const std::function<void()>& node);

  /// The same before the mesh of experts is chosen. When the node's turn comes, it is queued again
  /// under a tighter bound that is slower to compute.
  void add_node(Bound bound, Layouts layouts, const Floor& floor, const Rest& rest,
                const std::function<void()>& node);

  void add_contexts(const std::shared_ptr<Variant>& variant, Layouts layouts);

  void add_grids(const std::shared_ptr<Variant>& variant, Layouts layouts,
                 const ExpertDemand& experts = {});

  LayerWork total_of(Variant& variant);

  /// Waits for the host are left out too, as a rank with fewer experts has fewer launches.
  Rest rest_of(Variant& variant);

  /// The least time of a micro-batch, summed over the ranks of cp, on any mesh of experts.
  double least_work_s(Variant& variant);

  /// A lower bound on the step time from compute alone.
  [[nodiscard]] double arithmetic_seconds(const Layout& layout) const;

 private:
  struct Context {
    std::shared_ptr<Variant> variant;  // null if this cp is impossible
    double work_s = 0;
    Rest rest{};
  };

  /// One choice of strategies under one form of cp.
  struct Contexts {
    ContextExchange exchange{};
    std::map<int, Context> by_cp{};
  };

  /// The same strategies under other forms of cp or of experts.
  std::shared_ptr<Variant> form_of(const std::shared_ptr<Variant>& variant, const Layout& layout);
  /// The meshes of experts that the variant could have, on a stage of any size that is searched.
  const std::vector<ExpertDemand>& expert_demands(const Variant& variant);
  /// The total work over all ranks of a cp is at least that of any cp that divides it. So each node
  /// multiplies the `known` cp by one prime factor, which tightens the bound: cp = 12 is reached by
  /// way of 2 and 4.
  void add_cp(const std::shared_ptr<Contexts>& contexts, Layouts layouts, int known);
  Context context_of(const std::shared_ptr<Variant>& variant);
  const Context& context_at(Contexts& contexts, int cp, int divisor);
  [[nodiscard]] bool can_launch(Layouts layouts, const Layout& mesh, bool sequence_parallel) const;
  void add_expert_meshes(const std::shared_ptr<Variant>& variant, Layouts layouts);

  const SearchRequest& request_;
  Hardware& hardware_;
  ExpertBounds& experts_;
  const RecomputeBound& recompute_;
  LayoutBounds& bounds_;
  NodeQueue& nodes_;
  PipelineSearch& pipelines_;
  bool has_floors_;
  PipelineFill fill_;

  std::map<int, std::set<int>> stage_sizes_;
  std::map<std::array<int, 3>, std::vector<ExpertDemand>>
      expert_demands_;  // by tp, cp and micro-batch
  std::map<std::tuple<const Strategies*, int, ContextExchange, int, int>, std::shared_ptr<Variant>>
      forms_;
};

}  // namespace tp_plan
