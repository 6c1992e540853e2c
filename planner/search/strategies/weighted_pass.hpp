#pragma once

#include <optional>
#include <vector>

#include "planner/search/strategies/bucket_tree.hpp"

namespace tp_plan {

/// Turns time and memory into one number.
struct Weighting {
  double per_second = 1;
  double per_byte = 0;

  [[nodiscard]] double of(const Cost& cost) const {
    return (per_second * cost.seconds) + (per_byte * cost.bytes);
  }
};

/// Variable elimination for one weighting.
class WeightedPass {
 public:
  WeightedPass(const Problem& problem, const BucketTree& tree, const Weighting& weights);

  /// Nothing if every choice is forbidden.
  [[nodiscard]] std::optional<std::vector<int>> best_values() const;

  /// For each entry of each message, the least that all the rest of the problem adds to it.
  [[nodiscard]] std::vector<std::vector<double>> outside() const;

  /// Fills `sums`, for each value of the bucket's variable, with the least that its inputs add up
  /// to.
  void sum_inputs(const Bucket& bucket, const std::vector<std::size_t>& term_bases,
                  const std::vector<std::size_t>& message_bases, std::vector<double>& sums) const;

 private:
  const BucketTree& tree_;
  std::vector<std::vector<double>> terms_;
  std::vector<std::vector<double>> messages_;
};

}  // namespace tp_plan
