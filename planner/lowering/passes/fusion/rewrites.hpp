#pragma once

#include "planner/lowering/passes/fusion/layer_code.hpp"

// The steps of the pass `fuse_kernels`, in the order in which it takes them.

namespace tp_plan {

/// Moves each residual addition into the GEMM before it, or else into the norm after it. In the
/// backward pass, a norm adds the residual's gradient, which was first copied.
void fuse_additions(LayerCode& code);

/// Lets each rotation overwrite its input, if nothing else reads that. Joined projections then hold
/// just what attention saves.
void rotate_in_place(LayerCode& code);

/// Joins GEMMs that differ only in their weights, where those lie back to back. Their results, or
/// the gradients of those, become columns of one matrix.
void join_projections(LayerCode& code);

/// Joins rotations of neighbouring columns.
void join_rotations(LayerCode& code);

/// Pads the rows of logits, and of their gradient, whose classes are no aligned number.
void pad_logits(LayerCode& code);

}  // namespace tp_plan
