#include "core/names.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>

namespace tp_plan {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return lower;
}

std::string join(const std::vector<std::string>& words, std::string_view separator) {
  return fmt::format("{}", fmt::join(words, separator));
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::string replace_all(std::string text, std::string_view pattern, std::string_view replacement) {
  for (auto at = text.find(pattern); at != std::string::npos;
       at = text.find(pattern, at + replacement.size())) {
    text.replace(at, pattern.size(), replacement);
  }
  return text;
}

std::vector<std::string> told_apart(const std::vector<std::string>& names) {
  std::vector<std::string> labels;
  labels.reserve(names.size());
  for (auto name = names.begin(); name != names.end(); ++name) {
    const auto earlier = std::count(names.begin(), name, *name);
    labels.push_back(earlier == 0 ? *name : *name + "." + std::to_string(earlier + 1));
  }
  return labels;
}

std::optional<std::string> nearest_word(std::string_view word,
                                        const std::vector<std::string>& known) {
  if (known.empty()) return std::nullopt;
  const std::string typed = lower_case(word);
  const auto distance = [&](const std::string& name) { return edit_distance(typed, name); };
  const std::string& nearest = *std::ranges::min_element(known, {}, distance);
  if (distance(nearest) > std::max<std::size_t>(2, typed.size() / 3)) return std::nullopt;
  return nearest;
}

std::string suggest(std::string_view word, const std::vector<std::string>& known) {
  if (known.empty()) return "none is defined";
  const std::optional<std::string> nearest = nearest_word(word, known);
  return fmt::format("{}use one of: {}", nearest ? "did you mean '" + *nearest + "'? Or " : "",
                     join(known));
}

}  // namespace tp_plan
