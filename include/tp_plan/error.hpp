#pragma once

#include <stdexcept>
#include <string>

#include "tp_plan/export.hpp"

namespace tp_plan {

/// A user's mistake: what is wrong and where, then what to do next.
class TP_PLAN_API InputError : public std::runtime_error {
 public:
  InputError(const std::string& problem, const std::string& remedy)
      : std::runtime_error(problem + "\n  " + remedy) {}
  /// The whole message of another InputError.
  explicit InputError(const std::string& message) : std::runtime_error(message) {}
};

/// The input was sound, but the work could not be done.
class TP_PLAN_API RunError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller asked for the work to stop.
class TP_PLAN_API Interrupted : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }
};

}  // namespace tp_plan
