#include "core/caller.hpp"

#include <utility>

#include "core/error.hpp"

namespace tp_plan {
namespace {

thread_local Caller* current_caller = nullptr;

}  // namespace

Caller::Caller(std::function<bool()> should_stop, bool asks_outer)
    : should_stop_(std::move(should_stop)),
      asks_outer_(asks_outer),
      outer_(std::exchange(current_caller, this)) {}

Caller::~Caller() { current_caller = outer_; }

void check_interrupt() {
  constexpr std::chrono::milliseconds kBetweenQuestions{50};
  for (Caller* caller = current_caller; caller != nullptr && caller->should_stop_;
       caller = caller->asks_outer_ ? caller->outer_ : nullptr) {
    if (!caller->has_stopped_ && std::chrono::steady_clock::now() >= caller->next_question_) {
      caller->has_stopped_ = caller->should_stop_();
      caller->next_question_ = std::chrono::steady_clock::now() + kBetweenQuestions;
    }
    if (caller->has_stopped_) throw Interrupted();
  }
}

}  // namespace tp_plan
