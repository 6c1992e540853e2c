#pragma once

#include "planner/lowering/ops/operator_lowering.hpp"
#include "program/program.hpp"

// The memory and dropout that other frameworks have in a layer, and `native` does not.

namespace tp_plan {

/// Whether it is the GEMM that makes the logits.
bool is_output_head(const Operator& op, const Graph& graph);

/// The size of the other matrices that the checkpoint stores in one tensor with this operator's, as
/// a multiple of its own.
double stored_with(const Operator& linear, const Graph& graph);

/// The elements of the largest shard.
double elements_of(const Operand& operand, const Emitter& emitter);

/// Takes so many bytes, until the last instruction that names the result.
Operand occupy(double bytes, Emitter& emitter);

/// The dropout probability that another framework applies in this operator's kernels. It drops a
/// branch where that is added to the residual, after any sum over tp.
double target_dropout(int op, const Emitter& emitter);

/// A loop over experts in Python asks the device for each one's tokens, and waits for the answer.
void wait_for_each_expert(const OperatorCall& call, Emitter& emitter);

/// Reserves what the framework saves after an operator's forward pass, such as dropout masks and
/// copies in wider types.
void hold_for_backward(OperatorCall& call, Emitter& emitter);

/// Ends that reservation after the operator's backward pass, and adds the framework's scratch
/// memory there.
void release_held(const OperatorCall& call, Emitter& emitter);

/// Reserves the copies that another framework makes of the head's weight gradient as it reduces it.
/// Only the head's is modelled, as it is the largest.
void stage_head_gradient(const OperatorCall& call, Emitter& emitter);

}  // namespace tp_plan
