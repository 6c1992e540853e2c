#pragma once

#include "models/config/settings.hpp"

namespace tp_plan {

/// Marks the matrices of a transformer's graph file that a `quantization_config` packs.
void mark_quantised(Json& document, const JsonNode& config, Settings& settings);

}  // namespace tp_plan
