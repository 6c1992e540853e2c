#pragma once

#include <vector>

#include "planner/lowering/block_lowering.hpp"

// The head's GEMM and the loss, a bounded number of tokens at a time. Nothing needs the loss before
// the step ends, so all of it runs in the backward pass: each chunk's logits are made once, scored,
// turned into gradients and dropped.

namespace tp_plan {

/// What one of the chunked operators reads from outside them, for the whole sequence.
struct ChunkedInput {
  Use use;
  ValueAndGradient whole;  // the gradient is added to
};

/// The uses by `ops` of tensors that none of them makes.
std::vector<Use> outer_uses(const Graph& graph, const std::vector<int>& ops);

/// The sharding of a ChunkedInput. It is the one that its operator wants, except that tp does not
/// split the sequence, so that all operators agree on which tokens a chunk has.
Sharding unchunked_sharding(const Plan& plan, Use use);

/// Records `ops` and their backward pass into `loop`, for each chunk in turn.
void lower_chunked_loss(const std::vector<int>& ops, const std::vector<ChunkedInput>& inputs,
                        const Operand& loss, Loop& loop, ProgramRecorder& emitter);

}  // namespace tp_plan
