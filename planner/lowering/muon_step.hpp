#pragma once

#include "planner/lowering/buckets.hpp"

namespace tp_plan {

/// Updates a bucket of matrices by their orthogonalised momentum, and clears its gradient.
void lower_muon_update(const ParameterBucket& bucket, const Operand& squared_norm,
                       Emitter& emitter);

}  // namespace tp_plan
