#pragma once

#include "planner/lowering/ops/operator_lowering.hpp"

// Attention whose scores get a mask or a learned bias.

namespace tp_plan {

void lower_biased_attention(OperatorCall& call, const AttentionOptions& options, Emitter& emitter);
void lower_biased_attention_backward(const OperatorCall& call, const AttentionOptions& options,
                                     Emitter& emitter);

}  // namespace tp_plan
