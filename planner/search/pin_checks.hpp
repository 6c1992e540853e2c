#pragma once

#include "planner/search/pins.hpp"
#include "planner/search/search.hpp"

// Each refuses pins that contradict each other, the cluster or the model.

namespace tp_plan {

/// The product of the pinned dp, tp, pp and cp, or more than any cluster has.
std::int64_t pinned_devices(const Pins& pins);

void check_enough_devices(int devices, const Pins& pins);
/// For a plan that is to use all the devices.
void check_degrees(int devices, const Pins& pins, bool may_idle);
void check_pipeline(int layers, const Pins& pins);

void check_target_task(const SearchRequest& request);
/// Against the lists of what the request's target has.
void check_target_pins(const SearchRequest& request);

/// For a target that refuses every layout that the pins leave. It names the tp and pp that it
/// takes.
[[noreturn]] void fail_for_target(const std::string& obstacle, const SearchRequest& request);

}  // namespace tp_plan
