#pragma once

#include "core/cluster.hpp"
#include "core/signature.hpp"

// What a step costs besides its price, under a target. For `native`, all are 0.

namespace tp_plan {

/// How long the host takes to issue it.
double host_seconds(const Signature& signature, const Cluster& cluster);

/// What a layer's launches add to its time on the device. The host runs ahead, but for a share.
double host_wait_seconds(double host_s, double device_s, double exposed_share);

/// The share of its price for which communication holds up any arithmetic beside it.
double hindering_share(const Signature& signature, const Cluster& cluster);

}  // namespace tp_plan
