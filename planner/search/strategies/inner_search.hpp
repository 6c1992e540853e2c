#pragma once

#include <map>
#include <optional>
#include <string>

#include "planner/search/search.hpp"
#include "planner/search/strategies/formulation.hpp"
#include "planner/search/strategies/solver.hpp"

namespace tp_plan {

/// The search for strategies on one tp mesh and micro-batch size. It is set up without a pipeline,
/// with as many replicas as there could be, and its results serve every dp and pp.
class InnerSearch {
 public:
  InnerSearch(const SearchRequest& request, const std::vector<int>& tp_axes, int micro_batch);
  /// For the sizes and the mesh of a plan that has no strategies yet.
  InnerSearch(const SearchRequest& request, Plan plan);
  InnerSearch(const InnerSearch&) = delete;
  InnerSearch& operator=(const InnerSearch&) = delete;

  /// Why there is no solution on this mesh, or an empty string. If it is not empty, no other method
  /// may be called.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }
  /// The settings of sequence parallelism to solve for, least restricted first. The solver ignores
  /// overlap and may miss the best plan, so an unpinned search also tries both pinned settings.
  [[nodiscard]] std::vector<std::optional<bool>> modes() const;
  Solver& solver(std::optional<bool> sequence_parallel);
  /// It is valid until the next call, as a graph is slow to copy.
  [[nodiscard]] const Plan& plan_for(const Solution& solution) {
    formulation_->apply(solution.values, plan_);
    return plan_;
  }
  [[nodiscard]] bool exact() const;

 private:
  const SearchRequest& request_;
  Plan plan_;
  std::string obstacle_;
  std::optional<Formulation> formulation_;
  std::map<std::optional<bool>, Solver> solvers_;
};

/// Samples in a micro-batch of the fullest rank.
int micro_batch_of(const Layout& layout, const Workload& workload);

[[noreturn]] void fail_unplannable(const std::string& obstacle);

}  // namespace tp_plan
