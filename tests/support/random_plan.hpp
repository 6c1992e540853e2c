#pragma once

#include "support/support.hpp"

namespace tp_plan::testing {

/// Any strategy for every operator, and any home for every tensor, however foolish.
Plan randomly_sharded(HandPlan hand, unsigned seed);

/// That, for a small transformer in any layout.
Plan random_plan(unsigned seed);

/// That, on up to `most_ranks`, with any pipeline, ZeRO stage, recomputation, context and expert
/// parallelism, fine-tuning and overlap too.
Plan random_combined_plan(unsigned seed, int most_ranks = 16);

/// The same plan for GPUs, where communication has its own stream. Nodes of two bring two-level
/// all-reduces.
Plan for_gpus(Plan plan, DType dtype = DType::Fp32);

}  // namespace tp_plan::testing
