#pragma once

#include "core/program.hpp"
#include "planner/lowering/operator_steps.hpp"
#include "planner/lowering/product.hpp"

// What other software does in a layer, and `native` does not.

namespace tp_plan {

/// The probability with which the operator's own kernels drop. Other software drops a branch as it
/// is added to the residual, after any sum over tp.
double target_dropout(int op, const Sink& sink);

/// After an operator's forward steps: its masks, and its copies in wider types.
void hold_for_backward(OperatorCall& call, Sink& sink);

/// After its backward steps.
void release_held(const OperatorCall& call, Sink& sink);

/// A linear operator's part of the one product that serves all with its input.
JointProduct joint_product(const Operator& op, const Sink& sink);

/// Marks the gathers before products, and the scatters after them, as running beside those.
void cover_with_products(Loop& loop, const Sink& sink);

/// The head's gradient is the largest, and other software copies it on its way to the other
/// replicas.
void stage_head_gradient(const OperatorCall& call, Sink& sink);

}  // namespace tp_plan
