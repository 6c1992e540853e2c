#include "planner/calibration/text_lines.hpp"

#include <charconv>
#include <cmath>

#include "core/names.hpp"

namespace tp_plan {
namespace {

/// The length of the terminal code that the text starts with, if any. Pasting may lose its escape.
std::size_t terminal_code_length(std::string_view text) {
  if (text.starts_with("[4m") || text.starts_with("[0m")) return 3;
  if (!text.starts_with("\x1b[")) return 0;
  const std::size_t last = text.find_first_not_of("0123456789;?", 2);
  return last == std::string_view::npos ? text.size() : last + 1;
}

}  // namespace

std::vector<std::string> plain_lines(std::string_view text) {
  const std::string spaced =
      replace_all(replace_all(std::string(text), "\xEF\xBB\xBF", ""), "\xC2\xA0", " ");
  std::vector<std::string> lines(1);
  for (std::string_view rest = spaced; !rest.empty();) {
    if (const std::size_t code = terminal_code_length(rest)) {
      rest.remove_prefix(code);
      continue;
    }
    if (rest[0] != '\n' && rest[0] != '\r') {
      lines.back() += rest[0];
    } else if (!rest.starts_with("\r\n") && !rest.starts_with("\r\r\n")) {
      lines.emplace_back();
    }
    rest.remove_prefix(1);
  }
  return lines;
}

std::vector<std::string> words_in(std::string_view line) {
  std::vector<std::string> words;
  for (std::size_t start = line.find_first_not_of(" \t"); start != std::string_view::npos;) {
    const std::size_t end = line.find_first_of(" \t", start);
    words.emplace_back(line.substr(start, end - start));
    start = line.find_first_not_of(" \t", end);
  }
  return words;
}

std::optional<double> number_in(std::string_view word) {
  double value = 0;
  const char* const begin = std::to_address(word.begin());
  const char* const end = std::to_address(word.end());
  const auto [stop, error] = std::from_chars(begin, end, value);
  if (stop != end || error != std::errc{} || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace tp_plan
