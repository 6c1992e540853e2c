#pragma once

#include "cost/frameworks/target.hpp"
#include "planner/plan.hpp"

// The sizes of the KV cache, and of a serving engine's other memory, in a plan for inference.

namespace tp_plan {

/// The number of sequences that each replica has room for, rounded up to whole micro-batches.
inline std::int64_t cache_slots(const Plan& plan) {
  return std::int64_t{plan.layout.micro_batches} * plan.micro_batch();
}

/// The operator's state for the sequences of all slots; empty if it keeps none.
std::vector<TensorLayout> cache_layouts(const Plan& plan, const Operator& op,
                                        const Strategy& strategy);

/// Whether the operator attends to the keys and values of an earlier layer. It has a cache of its
/// own only if that layer is on another stage.
bool reads_earlier_cache(const Graph& graph, const Operator& op);

/// The bytes that one layer of a block adds to a sequence's state, on the fullest rank.
std::int64_t cache_bytes(const Plan& plan, int block);

/// An engine is launched with room for at least kLeastServedSequences concurrent sequences, and for
/// more than kUsualServedSequences only if the plan has more.
constexpr std::int64_t kLeastServedSequences = 32;
constexpr std::int64_t kUsualServedSequences = 1024;

/// The share of an engine's full set of CUDA graphs that it captures for so many sequences.
double captured_share(std::int64_t sequences);

/// What an engine sets aside on a stage besides the cache: its CUDA graphs, and its sampler's
/// logits.
double engine_bytes_for_sequences(const Plan& plan, int layers, bool samples_tokens);

}  // namespace tp_plan
