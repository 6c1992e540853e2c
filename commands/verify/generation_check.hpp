#pragma once

#include "backend/launch/placement.hpp"
#include "commands/common/tensor_comparison.hpp"
#include "core/reporter.hpp"
#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// Generates from prompts of several lengths. One CPU rank then runs each finished sequence without
/// a KV cache, and every sampled token must have the highest logit there, with the same value.
/// Logits are compared and not tokens, because a near tie may fall either way.
Verification verify_generation(Plan plan, const LoweringOptions& options,
                               const ExecutionContext& context, const Reporter& reporter);

/// A cache in fp8 changes the logits, so the reference is one CPU rank that generates with such a
/// cache too.
Verification verify_fp8_cache(const Plan& plan, const LoweringOptions& options,
                              const ExecutionContext& context, const Reporter& reporter);

}  // namespace tp_plan
