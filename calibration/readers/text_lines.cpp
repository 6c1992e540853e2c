#include "calibration/readers/text_lines.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/names.hpp"

namespace tp_plan {
namespace {

constexpr std::size_t kMaxLines = 2'000'000;
constexpr std::size_t kMaxLineBytes = 1U << 20U;

/// The length of the ANSI escape sequence that the text starts with, or 0. Pasted text may have
/// lost the escape character itself.
std::size_t terminal_code_length(std::string_view text) {
  if (text.starts_with('[')) {
    constexpr std::size_t kLongestColour = 20;
    const std::size_t end = text.substr(0, kLongestColour).find_first_not_of("0123456789;", 1);
    return end > 1 && end != std::string_view::npos && text[end] == 'm' ? end + 1 : 0;
  }
  if (!text.starts_with("\x1b[")) return 0;
  const std::size_t last = text.find_first_not_of("0123456789;?", 2);
  return last == std::string_view::npos ? text.size() : last + 1;
}

std::string without_codes(std::string_view line) {
  const std::string spaced =
      replace_all(replace_all(std::string(line), "\xEF\xBB\xBF", ""), "\xC2\xA0", " ");
  std::string plain;
  for (std::string_view rest = spaced; !rest.empty();) {
    const std::size_t code = terminal_code_length(rest);
    if (code == 0 && rest[0] != 0) plain += rest[0];
    rest.remove_prefix(std::max<std::size_t>(code, 1));
  }
  return plain;
}

/// Takes the first line off the text, with its end.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

}  // namespace

std::vector<std::string_view> raw_lines(const std::string& path, std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    if (lines.size() == kMaxLines) {
      throw InputError(fmt::format("{}: has more than {} lines", path, kMaxLines),
                       "check that this is the right file; of a log, keep the tables");
    }
    lines.push_back(take_line(text));
  }
  return lines;
}

std::vector<std::string> plain_lines(const std::string& path, std::string_view text) {
  std::vector<std::string> lines;
  for (const std::string_view line : raw_lines(path, text)) {
    if (line.size() > kMaxLineBytes) {
      throw InputError(fmt::format("{}: line {}: is longer than 1 MiB", path, lines.size() + 1),
                       "check that this is the right file");
    }
    lines.push_back(without_codes(line));
  }
  return lines;
}

bool is_filler(std::string_view line) {
  line = trimmed(line);
  return line.empty() || line[0] == '#' || line.starts_with("//") || line.starts_with("```");
}

std::string_view without_leading_filler(std::string_view text) {
  const std::size_t least_left = text.size() - std::min(text.size(), kMaxLineBytes);
  for (std::string_view rest = text; rest.size() > least_left && is_filler(take_line(rest));)
    text = rest;
  return text.substr(std::min(text.find_first_not_of(" \t"), text.size()));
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

}  // namespace tp_plan
