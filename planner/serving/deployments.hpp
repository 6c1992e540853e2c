#pragma once

#include "planner/serving/deployment.hpp"

namespace tp_plan {

struct Deployments {
  std::vector<Deployment> all;  // plainest first
  int solved = 0;
  bool exact = true;
};

/// Every dp, tp, pp and mesh of experts that the pins allow, each with the best strategies for its
/// tp. Those with idle replicas, or shards that cut through a block of quantised weights, are there
/// only if nothing else fits. If there are none, it is an InputError.
Deployments list_deployments(const SearchRequest& request, const Reporter& reporter);

}  // namespace tp_plan
