#pragma once

#include "core/cluster.hpp"
#include "core/program.hpp"
#include "simulator/memory.hpp"

namespace tp_plan {

/// What a role's `peak` of live tensors comes to under the caching allocator of the cluster's
/// target. That has no arena: it loses memory to fragments, and keeps freed blocks until the device
/// is full.
StageMemory under_allocator(const Role& role, BytesByKind peak, int communicators,
                            const Cluster& cluster);

}  // namespace tp_plan
