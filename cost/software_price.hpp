#pragma once

#include "core/cluster.hpp"
#include "core/signature.hpp"

// What a step costs besides its price, under a target. For `native`, both are 0.

namespace tp_plan {

/// How long the host takes to issue it. A layer takes at least the sum of these.
double host_seconds(const Signature& signature, const Cluster& cluster);

/// The share of its price for which communication holds up any arithmetic beside it.
double hindering_share(const Signature& signature, const Cluster& cluster);

}  // namespace tp_plan
