#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/graph.hpp"

namespace tp_plan {

/// The words of `--base-weights`.
std::vector<std::string> base_weight_names();

/// The model as it would be if its config stated this quantisation in place of its own.
Graph with_base_weights(Graph graph, const std::optional<std::string>& name);

}  // namespace tp_plan
