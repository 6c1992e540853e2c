#pragma once

#include <string>
#include <vector>

#include "models/ops/definition.hpp"

// What all kinds of attention share. Their first input is the queries.

namespace tp_plan {

/// The keys of a graph file that `read_attention` reads.
std::vector<std::string> attention_keys();
AttentionAttributes read_attention(const Definition& def, bool usually_causal = true);

/// The attributes of attention whose input `choices`, unless that is -1, comes from an indexer.
AttentionAttributes read_sparse_attention(const Definition& def, int choices);

/// Adds a factor for each dimension of the queries, and returns them.
Dims add_query_factors(const Definition& def, bool any_length = false);

/// The training FLOPs of the scores and the weighted sum, without any projection.
double attention_training_flops(const Graph& graph, const Operator& op);

/// The tokens of a sequence that its cache holds: all, or those of one window or chunk.
std::int64_t cache_capacity(const Operator& op, std::int64_t seq_len);

/// Shortens windows and chunks, so that a short sequence is still longer than they are.
void shrink_attention(Operator& op, const ShardMultiples& multiples, Graph& graph);

}  // namespace tp_plan
