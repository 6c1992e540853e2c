#pragma once

#include "planner/lowering/ops/operator_lowering.hpp"

// What PyTorch, PEFT, bitsandbytes and TRL do around the GEMMs of a linear module: they cast and
// dequantise its operands, and its weight's gradient passes through tensors of its own. These
// instructions are priced but never run.

namespace tp_plan {

/// Casts the operands of an operator's GEMMs as its forward pass does, and saves the copies in
/// `call.casts`.
void cast_operands(OperatorCall& call, Emitter& emitter);

/// Puts those copies in the place of the call's inputs.
void use_casts(OperatorCall& call);

/// Casts the output's gradient to the type in which the operator's GEMMs ran.
void cast_output_gradient(OperatorCall& call, Emitter& emitter);

/// Widens the operator's quantised matrices into scratch memory, for one pass.
void dequantise_weights(const OperatorCall& call, Emitter& emitter);

/// Where a model stores several projections as one matrix, PEFT adapts them as one. Reserves what
/// that sum holds beyond this operator's part of it.
void add_fused_adapter(const OperatorCall& call, Emitter& emitter);

/// Before the head's gradients: what a loss in tiles computes again, and holds meanwhile.
void redo_logit_tiles(const OperatorCall& call, Emitter& emitter);

/// Reserves the tensors in which autograd hands a weight's gradient over.
void stage_weight_gradient(const OperatorCall& call, Emitter& emitter);

}  // namespace tp_plan
