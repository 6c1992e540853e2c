#pragma once

#include <string>
#include <string_view>

#include "core/json.hpp"

namespace tp_plan {

/// Takes comments, and refuses a key that stands twice and a text past the limits.
Json parse_json(std::string_view text, const std::string& source);

/// Refuses a text with too many values before any memory goes to them.
void check_value_count(std::string_view text, const std::string& source);

}  // namespace tp_plan
