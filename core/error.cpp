#include "core/error.hpp"

#include <fmt/format.h>

namespace tp_plan {

std::string problem_of(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, message.find('\n'));
}

void fail_invariant(std::string_view what, std::source_location where) {
  throw std::logic_error(fmt::format("internal error, please report it: {} ({}:{})", what,
                                     where.file_name(), where.line()));
}

}  // namespace tp_plan
