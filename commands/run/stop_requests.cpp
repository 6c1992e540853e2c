#include "commands/run/stop_requests.hpp"

#include "core/caller.hpp"
#include "core/error.hpp"

namespace tp_plan {

StopRequests::StopRequests(ProcessWorld& world) : world_(world) {
  if (world_.watch() != nullptr) world_.watch()->defer_signals(true);
}

StopRequests::~StopRequests() {
  if (world_.watch() != nullptr) world_.watch()->defer_signals(false);
}

bool StopRequests::is_asked(bool has_own_reason) {
  try {
    check_interrupt();
  } catch (const Interrupted&) {
    caller_has_asked_ = true;
  }
  return world_.sum(has_own_reason || caller_has_asked_ || Watch::has_signal() ? 1 : 0,
                    "to end their step") > 0;
}

void StopRequests::stop(const std::string& advice) const {
  if (caller_has_asked_) throw Interrupted();
  const std::string message = "stopped by a signal\n  " + advice;
  if (world_.watch() != nullptr && world_.processes() == nullptr)
    world_.watch()->end_process(message);
  throw RunError(message);
}

void uninterrupted(const std::function<void()>& work) {
  const Caller never_stops(nullptr);
  work();
}

}  // namespace tp_plan
