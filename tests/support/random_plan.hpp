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
/// The same for the layers of `small_hybrid`.
Plan random_hybrid_plan(unsigned seed, int most_ranks = 12);

/// The same model and workload in another such layout.
Plan randomly_laid_out(const Plan& plan, unsigned seed, int most_ranks);

/// A plan for inference with any strategies and homes. The layout needs its chunks.
Plan random_serving_plan(const Graph& graph, Layout layout, int batch, unsigned seed,
                         const Inference& inference = {7, 9});

/// Between them: replicas, uneven tp, two tp axes, experts across replicas, and pipelines with
/// fewer, as many and more micro-batches than stages. For graphs of two layers.
std::vector<Layout> serving_layouts();

/// The same plan for GPUs, where communication has its own stream. Nodes of two bring two-level
/// all-reduces.
Plan for_gpus(Plan plan, DType dtype = DType::Fp32);

}  // namespace tp_plan::testing
