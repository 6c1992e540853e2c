#include "commands/plan/change.hpp"

#include <fmt/format.h>

#include <cmath>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/units.hpp"

namespace tp_plan {
namespace {

/// Rounds a time up to two digits. Returns the text for the flag, and the value that this text
/// parses to.
std::pair<std::string, double> round_limit(double seconds) {
  const double step = std::pow(10.0, std::floor(std::log10(seconds)) - 1);
  const double rounded = (std::floor(seconds / step) + 1) * step;
  const std::string text =
      rounded < 1 ? fmt::format("{:g}ms", 1000 * rounded) : fmt::format("{:g}s", rounded);
  return {text, parse_quantity(text, Unit::Seconds).value()};
}

}  // namespace

Change with_looser_limits(Change change, double first_token_s, double token_s) {
  const auto loosen = [&](const char* flag, std::optional<double>& limit_s, double seconds) {
    if (!limit_s || seconds <= *limit_s) return;
    const auto [text, value] = round_limit(seconds);
    limit_s = value;
    change.words.push_back(fmt::format("{} {}", flag, text));
  };
  loosen("--max-first-token", change.options.max_first_token_s, first_token_s);
  loosen("--max-token-time", change.options.max_token_s, token_s);
  return change;
}

std::string change_text(const std::vector<std::string>& words) {
  std::string text = words[0];
  for (int index = 1; index < length(words); ++index)
    text += (words[index - 1].starts_with("--") ? " " : ", ") + words[index];
  return text;
}

bool is_counted(const Input& given, const std::string& name) {
  return name.find(':') != std::string::npos && given.name().find(':') != std::string::npos &&
         name.find(' ') == std::string::npos;
}

}  // namespace tp_plan
