#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/reporter.hpp"
#include "exports/launch.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

std::vector<std::string> export_target_names();

/// The file name under which a target's launch is saved, unless the user gives another.
std::string usual_export_file(const std::string& target);

/// Whether `plan --target` takes the name too.
bool is_planning_target(const std::string& name);

/// Why the target's export cannot take this model and workload on these GPUs, whatever the layout.
/// Nothing if it can, or if the target has no export. TensorRT-LLM's static batches are also those
/// of its compiled engines, which have more families than its export, so only a load is refused.
std::optional<Obstacle> workload_obstacle(const Graph& graph, const Workload& workload,
                                          const Cluster& cluster, const SharedTarget& target,
                                          bool has_load = false);
/// The same for a target by its name, on any GPU.
std::optional<Obstacle> workload_obstacle(const Graph& graph, const Workload& workload,
                                          const std::string& target);

/// The programs of the target that can take the workload, which must have no `workload_obstacle`.
std::vector<SharedTarget> programs_for(const Graph& graph, const Workload& workload,
                                       const Cluster& cluster, const SharedTarget& target);

/// Why this plan cannot be exported, if it cannot. The plan must fit, and must have been made for
/// that target if `plan --target` takes it.
std::optional<Obstacle> launch_obstacle(const Plan& plan, const std::string& target);

/// The plan as that export launches it, under that target. Throws an Obstacle if it cannot.
Plan launched_plan(const Plan& plan, const std::string& target);

/// Writes the launch, or throws an Obstacle. A plan made for another target is first checked
/// against this target's rules and predicted again. Without `file`, the launch command names the
/// target's usual file.
Launch export_plan(const Plan& plan, const std::string& target,
                   const std::optional<std::string>& file = {}, const Reporter& reporter = {});

/// Why a whole deployment cannot be launched on its own target, if it cannot. This reads the
/// model's config again, so a search asks `deployment_obstacle` instead.
std::optional<Obstacle> launch_obstacle(const ServingPlan& plan);

/// Writes the launch of a whole deployment, or throws an Obstacle. `target` must be the plan's own.
Launch export_plan(const ServingPlan& plan, const std::string& target,
                   const std::optional<std::string>& file = {}, const Reporter& reporter = {});

}  // namespace tp_plan
