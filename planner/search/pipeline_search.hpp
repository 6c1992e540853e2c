#pragma once

#include "planner/search/job_queue.hpp"
#include "planner/search/step_estimate.hpp"
#include "planner/search/variant.hpp"

namespace tp_plan {

/// How often a plan that overflows is made again for less room.
constexpr int kMaxRefits = 8;

/// The jobs that follow once strategies are known. In order, they take up a ZeRO stage, a schedule,
/// a cut into chunks, and at last a simulation.
class PipelineSearch {
 public:
  PipelineSearch(const SearchRequest& request, Hardware& hardware, JobQueue& jobs)
      : request_(request), layers_(total_layers(request.graph)), hardware_(hardware), jobs_(jobs) {}

  /// `grid` has the variant's cp and mesh of experts.
  void add(const std::shared_ptr<Variant>& variant, const Layout& grid);

  /// Ranks the plan if it fits, and returns the bytes by which each stage does not.
  std::vector<double> simulate(const Plan& solved, const Layout& layout);

  [[nodiscard]] int simulated() const { return simulated_; }

 private:
  using Shared = std::shared_ptr<Arranged>;

  void add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid);
  void add_schedules(const Shared& arranged, const Layout& unscheduled, const ModelTimes& model);
  void cut_into_chunks(const Shared& arranged, Layout layout, std::vector<double> room,
                       int attempt);
  std::vector<double> rooms(const Layout& layout);
  [[nodiscard]] StagePlanner planner_for(const Layout& layout,
                                         std::vector<StageProfile> profiles) const;

  const SearchRequest& request_;
  int layers_;
  Hardware& hardware_;
  JobQueue& jobs_;
  StepEstimator estimator_;
  int simulated_ = 0;
};

}  // namespace tp_plan
