#pragma once

#include <sys/types.h>

#include "support/command.hpp"

namespace tp_plan::testing {

/// A program that runs beside the test, in a process group that goes with this object.
class Child {
 public:
  /// `words` may begin with NAME=value, as in a shell.
  explicit Child(const Words& words);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  // These two fail the test rather than hang.
  void wait_for_message(const std::string& part);
  Reply finish();

 private:
  bool has_ended();

  Scratch scratch_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace tp_plan::testing
