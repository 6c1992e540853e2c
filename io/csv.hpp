#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tp_plan {

/// Splits a line of a table into cells, and removes their quotes and the blanks around them.
std::vector<std::string> csv_cells(std::string_view line, char separator);

/// Whether a line of a table is empty but for separators, or is a comment or a Markdown fence.
bool is_empty_row(std::string_view line);

}  // namespace tp_plan
