#pragma once

#include <cstdint>

#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// The limits that the engine chooses from the GPU and the layout, before it sizes its cache.
EngineLimits default_limits(const Plan& server, std::int64_t longest_prompt);

}  // namespace tp_plan
