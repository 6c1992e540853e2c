#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tp_plan::fuzz {

/// The document with a value or two changed, dropped, or taken from `donor`. Nothing unless it is
/// JSON. Changes to single bytes would seldom get past the syntax to the readers behind it.
std::optional<std::string> mutated_json(std::string_view text, std::string_view donor,
                                        unsigned seed);

}  // namespace tp_plan::fuzz
