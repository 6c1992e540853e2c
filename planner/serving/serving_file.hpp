#pragma once

#include "io/json.hpp"
#include "planner/serving/serving_plan.hpp"

// The file of a plan for serving. It is the plan file of one server that decodes, with the task
// "serve" and one more key, `serving`, for the load and the pools.

namespace tp_plan {

Json serving_plan_json(const ServingPlan& plan);

/// False for any other document, however malformed.
bool is_serving_plan(const JsonNode& document);

ServingPlan read_serving_plan(const JsonNode& document);

}  // namespace tp_plan
