#pragma once

#include <chrono>
#include <functional>

namespace tp_plan {

/// Lets a program interrupt a workflow that it has called. While this object lives,
/// `check_interrupt` on the same thread asks `should_stop`, so searches need not pass it down.
class Caller {
 public:
  /// With `asks_outer`, the thread's previous caller can still interrupt the work too.
  explicit Caller(std::function<bool()> should_stop, bool asks_outer = false);
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;
  ~Caller();

  [[nodiscard]] bool has_stopped() const { return has_stopped_; }

 private:
  friend void check_interrupt();

  std::function<bool()> should_stop_;
  std::chrono::steady_clock::time_point next_question_;
  bool has_stopped_ = false;
  bool asks_outer_;
  Caller* outer_;
};

/// Throws Interrupted if the caller wants that. It is cheap enough to call in any loop.
void check_interrupt();

}  // namespace tp_plan
