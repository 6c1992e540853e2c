#pragma once

#include <optional>
#include <string>

#include "models/graph.hpp"
#include "models/huggingface/settings.hpp"

namespace tp_plan {

/// Marks the matrices of a transformer's graph file that its config says are packed.
void mark_quantised(Json& document, const JsonNode& config, Settings& settings);

/// Gives a transformer's graph file and its config this `quantization_config` in place of their
/// own. Null leaves nothing quantised.
void requantise(Json& document, const Json& quantisation);

/// Whether `mark_quantised` gives this name to a copy of a block.
bool is_repacked_copy(const std::string& block);

/// The type of KV cache that the model's checkpoint asks for, which serving engines then use.
std::optional<DType> checkpoint_cache_dtype(const Graph& graph);

/// Whether the model's checkpoint stores any matrix in this format.
bool has_matrices_in(const Graph& graph, DType format);

}  // namespace tp_plan
