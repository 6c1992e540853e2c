#include "calibration/readers/log_fields.hpp"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <string>

#include "core/numerals.hpp"

namespace tp_plan {
namespace {

constexpr double kLargestLogged = 1e15;

bool is_decimal_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_part_of_name(char letter) {
  return letter == '_' || std::isalnum(static_cast<unsigned char>(letter)) != 0;
}

/// Whether the text starts like the pattern, in which 0 stands for any digit.
bool starts_like(std::string_view text, std::string_view pattern) {
  return std::ranges::equal(pattern, text.substr(0, pattern.size()), [](char wanted, char letter) {
    return wanted == '0' ? is_decimal_digit(letter) : wanted == letter;
  });
}

std::optional<double> leading_logged_number(std::string_view text) {
  constexpr std::size_t kMostCharacters = 40;
  std::string digits;
  for (text = text.substr(0, kMostCharacters); !text.empty(); text.remove_prefix(1)) {
    if (starts_like(text, ",000") && !starts_like(text, ",0000")) continue;
    const bool is_exponent = starts_like(text, "e-0") || starts_like(text, "e+0");
    if (is_exponent) {
      digits += text[0];
      text.remove_prefix(1);
    } else if (!is_decimal_digit(text[0]) && !starts_like(text, ".0")) {
      break;
    }
    digits += text[0];
  }
  const std::optional<double> number = parse_number(digits);
  return number <= kLargestLogged ? number : std::nullopt;
}

}  // namespace

std::string_view text_after(std::string_view line, std::string_view label) {
  for (std::size_t at = line.find(label); at != std::string_view::npos;
       at = line.find(label, at + 1)) {
    if (at == 0 || !is_part_of_name(label[0]) || !is_part_of_name(line[at - 1]))
      return line.substr(at + label.size());
  }
  return {};
}

std::optional<double> number_after(std::string_view line, std::string_view label) {
  const std::string_view rest = text_after(line, label);
  return leading_logged_number(
      rest.substr(std::min(rest.find_first_not_of(" \t.\"':="), rest.size())));
}

std::optional<std::int64_t> step_after(std::string_view line, std::string_view label) {
  const std::optional<double> number = number_after(line, label);
  return number ? std::optional(static_cast<std::int64_t>(*number)) : std::nullopt;
}

std::optional<double> pace_after(std::string_view line, std::string_view label) {
  constexpr double kSmallest = 1e-6;
  const std::optional<double> number = number_after(line, label);
  return number >= kSmallest ? number : std::nullopt;
}

std::optional<double> number_before(std::string_view line, std::string_view label) {
  const std::size_t end = line.find(label);
  if (end == std::string_view::npos) return std::nullopt;
  const std::string_view before = line.substr(0, end);
  return leading_logged_number(before.substr(before.find_last_not_of("0123456789,.") + 1));
}

std::optional<TimeStamp> time_stamp_in(std::string_view line) {
  constexpr std::string_view kPattern = "0000-00-00 00:00:00";
  while (line.size() >= kPattern.size() && !starts_like(line, kPattern)) line.remove_prefix(1);
  if (line.size() < kPattern.size()) return std::nullopt;
  const auto field = [&](std::size_t first, std::size_t digits) {
    return std::stoi(std::string(line.substr(first, digits)));
  };
  const std::chrono::year_month_day date =
      std::chrono::year(field(0, 4)) / field(5, 2) / field(8, 2);
  if (!date.ok()) return std::nullopt;
  const auto days = static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
  double seconds = (((((days * 24) + field(11, 2)) * 60) + field(14, 2)) * 60) + field(17, 2);
  const std::string_view fraction = line.substr(kPattern.size());
  if (starts_like(fraction, ",000") || starts_like(fraction, ".000"))
    seconds += field(kPattern.size() + 1, 3) / 1e3;
  return TimeStamp{field(0, 4), seconds};
}

bool is_pytorch_out_of_memory(std::string_view line) {
  return mentions(line, "CUDA out of memory") || mentions(line, "HIP out of memory");
}

bool is_out_of_memory(std::string_view line) {
  if (!mentions(line, "out of memory")) return false;
  return is_pytorch_out_of_memory(line) || mentions(line, "CUDA error: out of memory") ||
         mentions(line, "HIP error: out of memory") || mentions(line, "Cuda failure");
}

}  // namespace tp_plan
