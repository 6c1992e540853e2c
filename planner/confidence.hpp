#pragma once

#include "cost/error_range.hpp"
#include "planner/plan.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

ErrorRange error_range(const Plan& plan);

/// By how much the fullest device's need may be off. A native plan's arena is exact, so there it is
/// only the context and the communicators.
std::int64_t memory_doubt_bytes(const Plan& plan, const Prediction& prediction);

/// It fits, but by less than that.
bool is_near_limit(const Plan& plan, const Prediction& prediction);

}  // namespace tp_plan
