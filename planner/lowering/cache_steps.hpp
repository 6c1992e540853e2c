#pragma once

#include "planner/lowering/operator_steps.hpp"

// The steps of inference that use a call's `state`.

namespace tp_plan {

/// Adds this pass's tokens to the caches: one operand for each.
void lower_cache_writes(const OperatorCall& call, const std::vector<Operand>& entries, Sink& sink);

/// Of one token of each sequence to its cache. With one cache, the values are its first features.
void lower_cached_attention(OperatorCall& call, AttentionOptions options, Sink& sink);

/// In the place of the loss. Over a split vocabulary, ranks exchange only their best token.
void lower_pick(const OperatorCall& call, Sink& sink);

}  // namespace tp_plan
