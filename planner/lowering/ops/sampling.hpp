#pragma once

#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {

/// Picks each sequence's next token. Over a split vocabulary, greedy ranks exchange only their best
/// token. To draw one, they gather the logits, as top-k and top-p rest on all of them.
void lower_sampling(const OperatorCall& call, Emitter& emitter);

}  // namespace tp_plan
