#pragma once

#include <string>
#include <vector>

#include "planner/plan.hpp"

// Which operators a chunked loss runs a few tokens at a time on the own backends.

namespace tp_plan {

/// Why the own backends cannot chunk the graph's loss, or an empty string.
std::string chunked_loss_obstacle(const Graph& graph);

/// The losses, and the operators from the head's GEMMs up to them, in the graph's order. There are
/// none unless the own backend trains with a chunked loss.
std::vector<int> chunked_operators(const Graph& graph, const Workload& workload,
                                   const Traits& traits);

/// Whether one of those operators makes the tensor, so that it never exists whole.
bool is_made_in_chunks(const Graph& graph, const Workload& workload, const Traits& traits,
                       int tensor);

}  // namespace tp_plan
