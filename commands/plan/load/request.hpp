#pragma once

#include "commands/plan/options.hpp"
#include "planner/search/capacity/serving_request.hpp"

namespace tp_plan {

/// Loads the model and any trace, and checks the options of --task serve against them and against
/// the cluster, whose devices must be of one kind.
ServingRequest make_serving_request(PlanOptions options, Cluster cluster,
                                    const Reporter& reporter = {});

}  // namespace tp_plan
