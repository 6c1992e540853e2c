#pragma once

#include <vector>

#include "planner/search/capacity/servers.hpp"
#include "planner/search/capacity/serving_request.hpp"

namespace tp_plan {

/// The shapes that a server of that role may have on the request's cluster, smallest first. Unless
/// the request forbids pruning, those are left out whose weights cannot fit, or that only add
/// stages to a server with memory to spare. If nothing can fit, the roomiest shape is left. Pins
/// that allow no shape are an InputError.
std::vector<ServerShape> server_shapes(const ServingRequest& request, PoolRole role,
                                       const ServerPlans& plans);

/// The replicas that the pins give a server of this shape, if they fix them.
std::optional<int> pinned_replicas(const ServingRequest& request, PoolRole role,
                                   const ServerShape& shape);

}  // namespace tp_plan
