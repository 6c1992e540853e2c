#include "planner/search/strategies/solver.hpp"

#include "planner/search/strategies/pareto_pass.hpp"

namespace tp_plan {
namespace {

// The small weights only break ties.
constexpr Weighting kTimeFirst{1, 1e-20};
constexpr Weighting kMemoryFirst{1e-2, 1};

}  // namespace

Solver::Solver(Problem problem, double max_bucket_entries, const Solver* relaxed)
    : problem_(std::move(problem)),
      max_bucket_entries_(max_bucket_entries),
      relaxed_(relaxed),
      fastest_(best_for(kTimeFirst)) {}

const BucketTree& Solver::tree() {
  if (tree_) return *tree_;
  const BucketTree& built = tree_.emplace(build_bucket_tree(problem_, max_bucket_entries_));
  exact_ = exact_ && built.exact;
  return built;
}

std::optional<Solution> Solver::best_for(const Weighting& weights) {
  const std::pair key(weights.per_second, weights.per_byte);
  if (const auto own = known_.find(key); own != known_.end()) return own->second;
  if (relaxed_ != nullptr && relaxed_->exact_ && relaxed_->known_.contains(key)) {
    const std::optional<Solution>& free = relaxed_->known_.at(key);
    if (!free || problem_.cost_of(free->values).allowed()) return free;
  }
  const auto values = WeightedPass(problem_, tree(), weights).best_values();
  std::optional<Solution>& best = known_[key];
  if (values) best = {*values, problem_.cost_of(*values)};
  return best;
}

std::optional<Solution> Solver::smallest() { return best_for(kMemoryFirst); }

std::optional<Solution> Solver::fastest_within(double max_bytes) {
  if (!fastest_ || fastest_->cost.bytes <= max_bytes) return fastest_;
  std::optional<Solution> fitting = smallest();
  if (!fitting || fitting->cost.bytes > max_bytes) return std::nullopt;

  // Close in along the convex hull of time against memory. That gives a good solution and a price
  // for memory, and with those two the exact pass has little left to look at.
  Cost too_large = fastest_->cost;
  Weighting trade;
  for (;;) {
    trade.per_byte =
        (fitting->cost.seconds - too_large.seconds) / (too_large.bytes - fitting->cost.bytes);
    if (trade.per_byte <= 0) return fitting;
    std::optional<Solution> between = best_for(trade);
    if (!between || trade.of(between->cost) >= trade.of(too_large) * (1 - 1e-12)) break;
    if (between->cost.bytes <= max_bytes) {
      fitting = std::move(between);
    } else {
      too_large = between->cost;
    }
  }
  const Cost corner{fitting->cost.seconds, max_bytes};
  const ParetoResult result = fastest_on_front(problem_, tree(), max_bytes,
                                               {{trade, trade.of(corner)},
                                                {kTimeFirst, kTimeFirst.of(corner)},
                                                {kMemoryFirst, kMemoryFirst.of(corner)}});
  exact_ = exact_ && result.exact;
  if (!result.values || problem_.cost_of(*result.values).seconds >= corner.seconds) return fitting;
  return Solution{*result.values, problem_.cost_of(*result.values)};
}

}  // namespace tp_plan
