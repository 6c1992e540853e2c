#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/json.hpp"

namespace tp_plan {

/// The one of `words` that the node has, whatever its case, its hyphens and any generation after
/// it, as in "Slingshot-11". `synonyms` are written without those.
std::string read_spelling(const JsonNode& node, const std::vector<std::string>& words,
                          const std::map<std::string, std::string>& synonyms = {});

}  // namespace tp_plan
