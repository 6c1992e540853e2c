#pragma once

#include "commands/common/answer.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// Checks each pool's Program, and simulates the plan's load. The answer is no if it does not fit,
/// is overloaded or misses its limits.
Answer simulate_served(const ServingPlan& plan);

}  // namespace tp_plan
