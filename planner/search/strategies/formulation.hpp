#pragma once

#include <optional>
#include <vector>

#include "planner/search/strategies/choices.hpp"
#include "planner/search/strategies/problem.hpp"

namespace tp_plan {

/// The inner search on one mesh as a Problem. It has a variable for each operator's strategy and
/// each tensor's sharding, and all layers of a block share them. `plan` has no strategies yet.
class Formulation {
 public:
  Formulation(const Plan& plan, const Pins& pins, Choices choices);

  /// With `sequence_parallel` true, every norm between the tp regions splits the sequence. With
  /// false, nothing splits it unless it is pinned to or has to. Unset leaves the choice free.
  [[nodiscard]] Problem problem(std::optional<bool> sequence_parallel = {}) const;
  /// Gives the plan the strategies and the shardings of a solution.
  void apply(const std::vector<int>& values, Plan& plan) const;

 private:
  [[nodiscard]] int variable_of(int tensor) const;

  const Plan& plan_;
  const Pins& pins_;
  Choices choices_;
  Problem problem_;
};

}  // namespace tp_plan
