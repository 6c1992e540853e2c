#pragma once

#include "commands/plan/options.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// The deployment and the load of a measured run whose task is serve. `options` are the run's keys,
/// and `request` has its model, its cluster and its engine.
ServingPlan read_served_run(const JsonNode& run, const PlanOptions& options,
                            const SearchRequest& request);

}  // namespace tp_plan
