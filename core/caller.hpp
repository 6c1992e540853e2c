#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <string>

namespace tp_plan {

/// What a program that calls a workflow in its own process supplies. It holds on the calling thread
/// while it lives, so that readers and searches need not pass it down.
class Caller {
 public:
  /// `documents` stand in for files of their names.
  Caller(std::map<std::string, std::string> documents, std::function<bool()> should_stop);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  [[nodiscard]] bool has_stopped() const { return has_stopped_; }

 private:
  friend const std::string* supplied_document(const std::string& name);
  friend void check_interrupt();

  std::map<std::string, std::string> documents_;
  std::function<bool()> should_stop_;
  std::chrono::steady_clock::time_point next_question_;
  bool has_stopped_ = false;
  Caller* outer_;
};

/// Null unless the caller has supplied one of this name.
const std::string* supplied_document(const std::string& name);

/// Throws Interrupted if the caller wants that. It is cheap enough for any loop's round.
void check_interrupt();

}  // namespace tp_plan
