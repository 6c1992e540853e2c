#pragma once

#include "models/graph.hpp"

namespace tp_plan {

/// The graph with nothing to learn or to keep. No tp axis may split tokens, of which a decode step
/// can have just one; so all tp ranks bring theirs to the experts, and get partial results.
///
/// A model that cannot make text token by token is an InputError, which begins with `asked_by`.
Graph for_inference(Graph graph, const std::string& asked_by);

/// Whether no position's result depends on a later position.
bool sees_only_the_past(const Graph& graph);

}  // namespace tp_plan
