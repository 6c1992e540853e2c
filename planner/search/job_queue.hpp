#pragma once

#include <cmath>
#include <deque>
#include <functional>
#include <queue>

#include "core/caller.hpp"
#include "planner/search/ranking.hpp"

namespace tp_plan {

/// Best first: each job has a lower bound on the step times that it can lead to, and running it
/// makes jobs with tighter ones, or ranks a plan.
class JobQueue {
 public:
  JobQueue(Ranking& ranking, bool prunes) : prunes_(prunes), ranking_(&ranking) {}

  /// Bounds are priced on the whole cluster. Plans on fewer devices have less jitter, and take
  /// this share of that.
  void discount_bounds(double share) { share_ = share; }

  /// Whether any plan that takes `seconds` could still rank.
  [[nodiscard]] bool is_open(double seconds) const {
    return !prunes_ || ranking_->is_open_to(seconds * share_);
  }
  /// Whether one of this kind could.
  [[nodiscard]] bool is_open(double seconds, const PlanKind& kind) const {
    return !prunes_ || ranking_->is_open_to(seconds * share_, kind);
  }

  /// With a kind, the job is dropped if a plan that beats its bound is known now or by then.
  void add(double bound_s, std::optional<PlanKind> kind, std::function<void()> job) {
    if (!std::isfinite(bound_s) || !(kind ? is_open(bound_s, *kind) : is_open(bound_s))) return;
    order_.emplace(bound_s, jobs_.size());
    jobs_.emplace_back(kind, std::move(job));
  }
  void rank(Finalist finalist) { ranking_->add(std::move(finalist)); }

  /// Runs the jobs that could change the ranking, and drops the others.
  void run() {
    while (!order_.empty() && is_open(order_.top().first)) {
      check_interrupt();
      const auto [bound_s, index] = order_.top();
      order_.pop();
      const auto [kind, job] = std::move(jobs_[index]);
      if (!kind || is_open(bound_s, *kind)) job();
    }
    order_ = {};
    jobs_.clear();
  }

 private:
  using Place = std::pair<double, std::size_t>;  // ties go to the earlier job

  bool prunes_;
  Ranking* ranking_;
  double share_ = 1;
  std::deque<std::pair<std::optional<PlanKind>, std::function<void()>>> jobs_;
  std::priority_queue<Place, std::vector<Place>, std::greater<>> order_;
};

}  // namespace tp_plan
