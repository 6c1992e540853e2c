#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tp_plan {

/// The lines of a saved text, whatever their ends, without a byte order mark or terminal codes.
std::vector<std::string> plain_lines(std::string_view text);

/// What blanks separate.
std::vector<std::string> words_in(std::string_view line);

/// Nothing unless the whole word is a finite number.
std::optional<double> number_in(std::string_view word);

}  // namespace tp_plan
