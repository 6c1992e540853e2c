#pragma once

#include "planner/plan.hpp"

// Both functions throw an Obstacle.

namespace tp_plan {

/// Checks that the layout keeps the rules of the plan's own target.
void require_target_rules(const Plan& plan);

/// The same layout for another target, with that target's own strategy for each operator.
Plan retargeted(const Plan& plan, const SharedTarget& target);

/// The strategies that the plan's target would choose on its mesh.
Plan usual_splits(const Plan& plan, bool sequence_parallel);

}  // namespace tp_plan
