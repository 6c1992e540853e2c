#pragma once

#include "planner/confidence.hpp"
#include "planner/search/node_queue.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/search/training/step_estimate.hpp"
#include "planner/search/variant.hpp"

namespace tp_plan {

/// The most times that a plan which overflows memory is rebuilt with a smaller budget.
constexpr int kMaxRefits = 8;

/// The bytes by which each stage does not fit, and by which it does not keep its headroom.
struct Excess {
  std::vector<double> over_capacity;
  std::vector<double> over_headroom;

  [[nodiscard]] const std::vector<double>& against(Aim aim) const {
    return aim == Aim::Riskier ? over_capacity : over_headroom;
  }
};

/// A variant on one dp, pp and ZeRO stage.
struct Arranged {
  std::shared_ptr<Variant> variant;
  Layout layout;
  std::vector<StageProfile> profiles{};  // of each stage
  // The cuts that have been simulated. Those made for different aims often come out the same.
  std::vector<std::pair<Layout, Excess>> simulated{};

  [[nodiscard]] PlanKind kind(Aim aim = Aim::AnyPlace) const {
    return {layout, variant->strategies->sequence_parallel, aim};
  }
};

/// The last nodes of the search. They cut the layers into chunks, and simulate the plan.
class CutSearch {
 public:
  /// All arguments must outlive it.
  CutSearch(const SearchRequest& request, Hardware& hardware, const MemoryBound& memory,
            NodeQueue& nodes)
      : request_(request),
        layers_(request.graph),
        hardware_(hardware),
        memory_(memory),
        nodes_(nodes),
        budget_(request.platform(), request.headroom) {}

  using Shared = std::shared_ptr<Arranged>;
  /// Queues a cut for the schedule of `layout`. Returns the highest level of recomputation in it,
  /// or nothing if no cut fits.
  std::optional<Recompute> add_cut(const Shared& arranged, const Layout& layout, Aim aim);

  /// Ranks the plan if it fits.
  Excess simulate(const Strategies& strategies, const Layout& layout);

  /// The memory budget for each stage's buffers, until a simulation corrects it.
  std::vector<double> rooms(const Layout& layout, bool keeps_headroom);

  [[nodiscard]] StagePlanner planner_for(const Layout& layout,
                                         std::span<const StageProfile> profiles) const;
  [[nodiscard]] const LayerKinds& layers() const { return layers_; }

  /// The variants that have come close enough to a place to be simulated.
  [[nodiscard]] const std::vector<std::shared_ptr<Variant>>& contenders() const {
    return contenders_;
  }
  [[nodiscard]] int simulated() const { return simulated_; }

 private:
  /// What a cut into chunks is made for.
  struct Budget {
    Aim aim;
    std::vector<double> room;  // of each stage
    int attempt = 0;
  };
  struct Cut {
    Shared arranged;
    Layout layout;
    Budget budget;
  };

  std::optional<Recompute> add_cut(Cut cut);
  void screen(const std::shared_ptr<const Cut>& cut, double bound_s);
  bool correct(const Cut& cut, const Excess& excess);
  [[nodiscard]] std::vector<double> counted_bytes(const Cut& cut) const;

  [[nodiscard]] std::optional<Excess> fatal_excess(const Cut& cut, const Plan& plan,
                                                   StageMemories& memories, double bound_s) const;

  [[nodiscard]] Plan plan_of(const Strategies& strategies, const Layout& layout) const;
  Excess rank(Plan plan);
  void check_memory(const Candidate& candidate, const std::vector<double>& counted);

  const SearchRequest& request_;
  LayerKinds layers_;
  Hardware& hardware_;
  const MemoryBound& memory_;
  NodeQueue& nodes_;
  MemoryBudget budget_;
  StepEstimator estimator_;
  std::vector<std::shared_ptr<Variant>> contenders_;
  int simulated_ = 0;
};

}  // namespace tp_plan
