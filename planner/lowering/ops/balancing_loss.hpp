#pragma once

#include "planner/lowering/ops/operator_lowering.hpp"
#include "planner/lowering/program_recorder.hpp"

namespace tp_plan {

/// A stage's sum of the balancing loss. Experts divide their tokens over all of its ranks.
TensorLayout balancing_total_layout(const Emitter& emitter);

/// Adds a layer's balancing loss to the stage's sum, and its gradient to that of the router's
/// logits. It runs in the backward pass, so that a recomputed layer counts once.
void lower_balancing_loss(const OperatorCall& experts, ProgramRecorder& emitter);

}  // namespace tp_plan
