#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "planner/search/strategies/weighted_pass.hpp"

namespace tp_plan {

struct Solution {
  std::vector<int> values;
  Cost cost;
};

/// Solves a Problem exactly by variable elimination, for any number of memory limits.
class Solver {
 public:
  /// `relaxed` is a warm start: it has the same problem, less some terms that only forbid. Any of
  /// its solutions that those allow is taken as it is. It must outlive this.
  explicit Solver(Problem problem, double max_bucket_entries = kMaxBucketEntries,
                  const Solver* relaxed = nullptr);

  /// The fastest solution within the memory limit; nothing if none is that small.
  std::optional<Solution> fastest_within(double max_bytes);
  /// The solution with the least memory; nothing if every choice is forbidden.
  std::optional<Solution> smallest();
  /// The best when a byte is worth this many seconds.
  std::optional<Solution> best_at_price(double seconds_per_byte) {
    return best_for({1, seconds_per_byte});
  }
  /// False once a size cap has thinned a Pareto front or fixed a variable of a wide graph.
  [[nodiscard]] bool exact() const { return exact_; }

 private:
  std::optional<Solution> best_for(const Weighting& weights);
  const BucketTree& tree();

  Problem problem_;
  double max_bucket_entries_;
  const Solver* relaxed_;
  std::optional<BucketTree> tree_;  // built when it is first needed
  bool exact_ = true;
  std::map<std::pair<double, double>, std::optional<Solution>> known_;  // by weighting
  std::optional<Solution> fastest_;
};

}  // namespace tp_plan
