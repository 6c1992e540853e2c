#pragma once

#include <cstdint>

#include "planner/plan.hpp"

namespace tp_plan {

/// The lasting buffers that another framework's libraries for tp overlap and for the experts'
/// exchange take on each device, outside PyTorch's allocator.
std::int64_t library_bytes(const Plan& plan);

}  // namespace tp_plan
