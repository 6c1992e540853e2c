#pragma once

#include "core/program.hpp"
#include "planner/lowering/sink.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

/// The Program of one training step, or of one generation.
Program lower(const Plan& plan, const LoweringOptions& options = {});

}  // namespace tp_plan
