#pragma once

#include "io/json.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// Every request and every iteration of the plan's load, as docs/request-simulator.md describes
/// them.
Json batches_json(const ServingPlan& plan);

}  // namespace tp_plan
