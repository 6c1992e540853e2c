#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/reporter.hpp"
#include "exports/launch.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

std::vector<std::string> export_target_names();

/// Whether `plan --target` takes the name too.
bool is_planning_target(const std::string& name);

/// What stands against this model and workload whatever the layout, if the target has an export.
std::optional<Obstacle> job_obstacle(const Graph& graph, const Workload& workload,
                                     const std::string& target);

/// Of a plan that fits, and was made for that target if `plan --target` takes it.
std::optional<Obstacle> launch_obstacle(const Plan& plan, const std::string& target);

/// Throws an Obstacle. A plan for other software is first held against the target's rules and
/// predicted again. Without `file`, the launch command names the target's usual one.
Launch export_plan(const Plan& plan, const std::string& target,
                   const std::optional<std::string>& file = {}, const Reporter& reporter = {});

}  // namespace tp_plan
