#pragma once

#include <map>
#include <string>

#include "models/graph.hpp"

namespace tp_plan {

/// Where each adapter lies in PEFT's adapter_model.safetensors, by the parameter's full name. PEFT
/// has one A and one B for a module, so the parts of a fused one are rows of the same B.
std::map<std::string, CheckpointView> peft_views(const Graph& graph);

}  // namespace tp_plan
