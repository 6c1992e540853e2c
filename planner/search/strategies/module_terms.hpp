#pragma once

#include <vector>

#include "planner/search/strategies/choices.hpp"
#include "planner/search/strategies/problem.hpp"

// The inner search under the rules of planner/module_rules.hpp.

namespace tp_plan {

inline bool follows_module_rules(const Plan& plan) {
  return plan.target->traits.wraps_module && plan.layout.tp() > 1;
}

/// Terms that forbid what breaks a rule. The variables are those of a Formulation.
std::vector<Term> module_terms(const Plan& plan, const Choices& choices);

}  // namespace tp_plan
