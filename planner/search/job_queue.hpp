#pragma once

#include <cmath>
#include <functional>
#include <map>

#include "planner/search/ranking.hpp"

namespace tp_plan {

/// Best first: each job has a lower bound on the step times that it can lead to, and running it
/// makes jobs with tighter ones, or ranks a plan.
class JobQueue {
 public:
  explicit JobQueue(const SearchRequest& request)
      : prunes_(request.prune), ranking_(request.finalists) {}

  /// Whether a plan of this layout that takes `seconds` could still rank.
  [[nodiscard]] bool is_open(double seconds, const Layout& layout,
                             std::optional<bool> sequence_parallel) const {
    return !prunes_ || ranking_.is_open_to(seconds, layout, sequence_parallel);
  }

  void add(double bound_s, std::function<void()> job) {
    if (std::isfinite(bound_s)) jobs_.emplace(bound_s, std::move(job));
  }

  /// For one layout. The job is dropped if a plan that beats its bound is known now or by then.
  template <class Job>
  void add(double bound_s, const Layout& layout, std::optional<bool> sequence_parallel, Job job) {
    if (!is_open(bound_s, layout, sequence_parallel)) return;
    add(bound_s, [=, this, kind = Layout{1, layout.tp_axes, 1, layout.pp}, job = std::move(job)] {
      if (is_open(bound_s, kind, sequence_parallel)) job();
    });
  }

  void rank(Finalist finalist) { ranking_.add(std::move(finalist)); }

  std::vector<Finalist> run() && {
    while (!jobs_.empty() && (!prunes_ || ranking_.is_open_to(jobs_.begin()->first)))
      jobs_.extract(jobs_.begin()).mapped()();
    return std::move(ranking_).take();
  }

 private:
  bool prunes_;
  Ranking ranking_;
  std::multimap<double, std::function<void()>> jobs_;
};

}  // namespace tp_plan
