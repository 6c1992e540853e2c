#pragma once

#include <source_location>
#include <string>
#include <string_view>

#include "tp_plan/error.hpp"

namespace tp_plan {

/// The first line of the message: what is wrong, without the remedy.
std::string problem_of(const std::exception& error);

[[noreturn]] void fail_invariant(std::string_view what,
                                 std::source_location where = std::source_location::current());

/// An assertion that stays on in release builds: a wrong plan costs more than the check.
inline void ensure(bool holds, std::string_view what,
                   std::source_location where = std::source_location::current()) {
  if (!holds) fail_invariant(what, where);
}

}  // namespace tp_plan
