#pragma once

#include "planner/serving/serving_plan.hpp"
#include "simulator/requests/block_pool.hpp"

// How an engine divides a GPU's memory when it starts. The cache gets what is left of its share.

namespace tp_plan {

/// The memory of one GPU of the stage that has room for the fewest blocks.
struct ServerMemory {
  std::int64_t device_bytes = 0;
  std::int64_t weight_bytes = 0;
  std::int64_t activation_bytes = 0;  // at the token budget, with the sampler's logits
  std::int64_t graph_bytes = 0;
  std::int64_t other_bytes = 0;   // the context, communicators, workspaces and slots for states
  std::int64_t cache_bytes = 0;   // negative if the rest exceeds the engine's share
  BlockPool cache{};              // of one rank of data-parallel attention
  std::int64_t cache_tokens = 0;  // of that rank, as the engine reports them at its start

  /// Whether the engine starts, and can serve a request of so many tokens.
  [[nodiscard]] bool holds(std::int64_t tokens) const {
    return cache_bytes > 0 && cache.blocks_for(tokens) <= cache.blocks;
  }
};

/// What the engine chooses if it is launched with no limits, for prompts of up to so many tokens.
EngineLimits usual_limits(const Plan& server, std::int64_t longest_prompt);

/// A share above `largest_memory_share` counts as that one.
ServerMemory server_memory(const Plan& server, const EngineLimits& limits,
                           const Speculation& speculation = {});

/// The largest `memory_share` that leaves room for what the engine does not count in it.
double largest_memory_share(const Plan& server, const EngineLimits& limits,
                            const Speculation& speculation = {});

}  // namespace tp_plan
