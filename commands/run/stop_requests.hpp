#pragma once

#include <functional>
#include <string>

#include "backend/launch/world.hpp"

namespace tp_plan {

/// While this lives, Ctrl-C, a scheduler's warning and a caller's interrupt wait for the end of the
/// step, so that the run can be saved first.
class StopRequests {
 public:
  explicit StopRequests(ProcessWorld& world);
  StopRequests(const StopRequests&) = delete;
  StopRequests& operator=(const StopRequests&) = delete;
  ~StopRequests();

  /// Whether any process has been asked to stop. All call this together.
  bool is_asked(bool has_own_reason);
  /// Ends the run as the request would have, with `advice` in the message.
  [[noreturn]] void stop(const std::string& advice) const;

 private:
  ProcessWorld& world_;
  bool caller_has_asked_ = false;
};

/// Runs `work`, which a caller's interrupt does not cut short.
void uninterrupted(const std::function<void()>& work);

}  // namespace tp_plan
