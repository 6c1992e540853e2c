#pragma once

#include "backend/checkpoint/weights.hpp"
#include "backend/runtime/executor.hpp"

namespace tp_plan {

/// Writes a rank's weights and master weights, a few MiB at a time, so that loading needs little
/// memory beside the arena.
void load_weights(const Weights& weights, const Mesh& mesh, Executor& executor);

/// The same for some of one bucket's arrays. The first must hold all that the others do.
void load_bucket(const BucketEntry& bucket, const std::vector<Operand>& operands,
                 const Weights& weights, const Mesh& mesh, Executor& executor);
/// The weights, and the master weights if they are apart.
std::vector<Operand> weight_operands(const BucketEntry& bucket);

}  // namespace tp_plan
