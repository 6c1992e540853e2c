#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// Finds values in a line of a trainer's log. Launchers put prefixes of their own before a line, and
// ranks may print into the same line, so nothing here depends on where in the line a value stands.

namespace tp_plan {

inline bool mentions(std::string_view line, std::string_view words) {
  return line.find(words) != std::string_view::npos;
}

/// What follows the first `label` that is not the end of a longer name. Empty if there is none.
std::string_view text_after(std::string_view line, std::string_view label);

/// The number after the label and any spaces, dots, quotes, colons or equals signs. It may have
/// commas between its thousands. Numbers that are negative or beyond 10^15 count as none.
std::optional<double> number_after(std::string_view line, std::string_view label);

/// The same for the number of a step.
std::optional<std::int64_t> step_after(std::string_view line, std::string_view label);

/// The same for a time or a rate, which cannot be zero.
std::optional<double> pace_after(std::string_view line, std::string_view label);

/// The number that ends just before the label, as in "4,096 tokens".
std::optional<double> number_before(std::string_view line, std::string_view label);

struct TimeStamp {
  int year = 0;
  double seconds = 0;  // since 1970, in the machine's own time zone
};

/// The first stamp such as "2025-06-04 11:02:37,404".
std::optional<TimeStamp> time_stamp_in(std::string_view line);

/// Whether the line is PyTorch's error for a GPU without memory.
bool is_pytorch_out_of_memory(std::string_view line);

/// That, or the same failure inside CUDA or NCCL.
bool is_out_of_memory(std::string_view line);

}  // namespace tp_plan
