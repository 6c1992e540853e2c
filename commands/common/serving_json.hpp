#pragma once

#include "io/json.hpp"
#include "planner/serving/serving_prediction.hpp"

namespace tp_plan {

/// The `prediction` of a plan under a load. If it does not fit, there are no times.
Json serving_prediction_json(const ServingPlan& plan, const ServingPrediction& prediction);

}  // namespace tp_plan
