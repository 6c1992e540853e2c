#pragma once

#include "core/cluster.hpp"
#include "core/signature.hpp"

namespace tp_plan {

double communication_seconds(CommKind kind, const Signature& signature, const Cluster& cluster);

}  // namespace tp_plan
