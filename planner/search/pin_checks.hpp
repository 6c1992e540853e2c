#pragma once

#include "planner/search/pins.hpp"
#include "planner/search/search.hpp"

// Each refuses pins that contradict each other, the cluster or the model.

namespace tp_plan {

void check_degrees(int devices, const Pins& pins);
void check_pipeline(int layers, const Pins& pins);

/// Against the lists of what the request's target has.
void check_target_pins(const SearchRequest& request);

/// For a target that refuses every layout that the pins leave. It names the tp and pp that it
/// takes.
[[noreturn]] void fail_for_target(const std::string& obstacle, const SearchRequest& request);

}  // namespace tp_plan
