#pragma once

#include "planner/search/pins.hpp"

// Each refuses pins that contradict each other, the cluster or the model.

namespace tp_plan {

void check_degrees(int devices, const Pins& pins);
void check_pipeline(int layers, const Pins& pins);

}  // namespace tp_plan
