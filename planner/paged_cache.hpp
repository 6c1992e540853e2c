#pragma once

#include <cstdint>
#include <vector>

#include "planner/plan.hpp"
#include "simulator/requests/block_pool.hpp"

namespace tp_plan {

/// The `page_tokens` of a group of recurrent states, whose one page stands for a whole sequence.
constexpr std::int64_t kStateTokens = std::int64_t{1} << 40U;

/// Whether the model has compressed attention, whose cache holds entries for pools of tokens.
bool pools_tokens(const Graph& graph);

/// Whether it has recurrences or short convolutions, which keep a state of a fixed size.
bool keeps_states(const Graph& graph);

/// The groups of vLLM's cache, and the size of a block on a stage of these layers. `page_tokens`
/// applies if all layers are of one kind. The number of blocks is left at 0.
BlockPool vllm_blocks(const Plan& plan, const std::vector<Segment>& segments,
                      std::int64_t page_tokens);

/// What a stage of these layers keeps, on its fullest rank.
struct CacheSizes {
  std::int64_t full_token_bytes = 0;   // for a token, in the layers that attend to all
  std::int64_t local_token_bytes = 0;  // and in those that attend to a window or a chunk
  std::int64_t state_bytes = 0;        // for a sequence, in recurrences and convolutions
};
CacheSizes cache_sizes(const Plan& plan, const std::vector<Segment>& segments);

/// What vLLM's paged cache takes for one sequence on a stage of these layers, beyond the tensors of
/// `cache_bytes`.
std::int64_t cache_padding_bytes(const Plan& plan, const std::vector<Segment>& segments);

}  // namespace tp_plan
