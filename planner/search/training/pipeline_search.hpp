#pragma once

#include "planner/search/layouts.hpp"
#include "planner/search/node_queue.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/recompute_bound.hpp"
#include "planner/search/training/step_estimate.hpp"
#include "planner/search/variant.hpp"

namespace tp_plan {

/// The most times that a plan which overflows memory is rebuilt with a smaller budget.
constexpr int kMaxRefits = 8;

/// The search nodes that follow once strategies are known. In order, they choose a ZeRO stage, a
/// schedule and a cut into chunks, and finally simulate the plan.
class PipelineSearch {
 public:
  PipelineSearch(const SearchRequest& request, Hardware& hardware, const MemoryBound& memory,
                 RecomputeBound& recompute, NodeQueue& nodes)
      : request_(request),
        layers_(request.graph),
        fill_(request),
        hardware_(hardware),
        memory_(memory),
        recompute_(recompute),
        nodes_(nodes),
        states_(request.workload),
        budget_(request.platform(), request.headroom) {}

  /// Adds a node for each ZeRO stage and order of ranks. `grid` has the variant's cp and mesh of
  /// experts.
  void add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid, Demand demand);

  /// The bytes by which each stage does not fit, and by which it does not keep its headroom.
  struct Excess {
    std::vector<double> over_capacity;
    std::vector<double> over_headroom;
  };
  /// Ranks the plan if it fits.
  /// `counted` are the bytes that the cut into chunks expected on each stage, if there was one.
  Excess simulate(const Plan& solved, const Layout& layout,
                  const std::vector<double>& counted = {});

  /// The memory budget for each stage's buffers, until a simulation corrects it.
  std::vector<double> rooms(const Layout& layout, bool keeps_headroom);

  /// The variants that have come close enough to a place to be simulated.
  [[nodiscard]] const std::vector<std::shared_ptr<Variant>>& contenders() const {
    return contenders_;
  }
  [[nodiscard]] int simulated() const { return simulated_; }

 private:
  /// A variant on one dp, pp and ZeRO stage.
  struct Arranged {
    std::shared_ptr<Variant> variant;
    StateProfiles::Known* states;
    Layout layout;
    // The cuts that have been simulated. Those made for different aims often come out the same.
    std::vector<std::pair<Layout, Excess>> simulated{};
  };
  using Shared = std::shared_ptr<Arranged>;
  /// What a cut into chunks is made for.
  struct Cut {
    Aim aim;
    std::vector<double> room;  // the memory budget of each stage
    int attempt = 0;
  };
  /// Schedules with their lower bounds, sorted so that the lowest bound is last.
  using Schedules = std::vector<std::pair<double, ScheduleChoice>>;

  void add_schedules(const Shared& arranged, const ModelTimes& model, const Demand& demand);
  void add_next_schedule(const Shared& arranged, const std::shared_ptr<Schedules>& schedules);
  void add_cuts(const Shared& arranged, const Layout& layout, double bound_s);
  /// Cuts the layers into chunks and queues the result. Returns the highest level of recomputation
  /// in them, or nothing if no cut fits or the cut is unchanged.
  std::optional<Recompute> cut_into_chunks(const Shared& arranged, Layout layout, const Cut& cut);
  void refit(const Shared& arranged, const Layout& layout, const Cut& cut,
             const std::vector<double>& counted);

  void check_memory(const Candidate& candidate, const std::vector<double>& counted);

  StageProfile profile_of(const Arranged& arranged, const Cluster& cluster);
  std::vector<StageProfile> profiles_of(const Arranged& arranged);

  [[nodiscard]] StagePlanner planner_for(const Layout& layout,
                                         std::vector<StageProfile> profiles) const;

  const SearchRequest& request_;
  LayerKinds layers_;
  PipelineFill fill_;
  Hardware& hardware_;
  const MemoryBound& memory_;
  RecomputeBound& recompute_;
  NodeQueue& nodes_;
  StateProfiles states_;
  MemoryBudget budget_;
  StepEstimator estimator_;
  std::vector<std::shared_ptr<Variant>> contenders_;
  int simulated_ = 0;
};

}  // namespace tp_plan
