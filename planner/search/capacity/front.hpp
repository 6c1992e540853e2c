#pragma once

#include <vector>

#include "planner/search/capacity/server_catalog.hpp"
#include "planner/search/capacity/trials.hpp"

namespace tp_plan {

/// The tokens a second that one user reads, once the answer has begun.
double user_tokens_per_s(const ServingPrediction& prediction);
/// The tokens a second that are generated, for each device in use.
double device_tokens_per_s(const ServingCandidate& candidate);

/// A few closed loops on the Pareto front of those two, from the fastest user on. They obey the
/// pins, but not the limits on latency.
std::vector<ServingCandidate> user_front(ServerCatalog& catalog, Trials& trials, int devices,
                                         bool disaggregates);

}  // namespace tp_plan
