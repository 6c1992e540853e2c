#include "io/csv.hpp"

#include "core/names.hpp"

namespace tp_plan {

std::vector<std::string> csv_cells(std::string_view line, char separator) {
  std::vector<std::string> cells(1);
  bool quoted = false;
  for (const char letter : line) {
    if (letter == '"') {
      quoted = !quoted;
    } else if (letter == separator && !quoted) {
      cells.emplace_back();
    } else {
      cells.back() += letter;
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  return cells;
}

bool is_empty_row(std::string_view line) {
  const std::size_t first = line.find_first_not_of(" \t,;");
  if (first == std::string_view::npos || line[first] == '`') return true;
  // A spreadsheet's errors, such as #N/A and #DIV/0!, are cells that need attention.
  const std::string_view cell = line.substr(first, line.find_first_of(" \t,;", first) - first);
  return cell.starts_with('#') && cell != "#N/A" && !cell.ends_with('!') && !cell.ends_with('?');
}

}  // namespace tp_plan
