#pragma once

#include <vector>

#include "planner/lowering/ops/operator_lowering.hpp"

// The copies of weights that FSDP2 and autocast hold around the output head of a transformers
// model, where the forward pass has its peak.

namespace tp_plan {

/// The gathered weights of the layer that backward fetches while it works on the head; 0 without
/// FSDP2.
double prefetched_bytes(const Emitter& emitter);

/// Reserves those copies during the forward pass of the head or of the loss, beside `live`.
void hold_beside_head(const OperatorCall& call, std::vector<Operand> live, Emitter& emitter);

}  // namespace tp_plan
