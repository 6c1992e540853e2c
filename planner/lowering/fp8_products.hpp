#pragma once

#include "planner/lowering/program_recorder.hpp"

namespace tp_plan {

/// Gives the loop's products in fp8 the operands that the native backend needs to run them.
void complete_fp8_products(Loop& loop, ProgramRecorder& emitter);

/// Throws an InputError if a plan in fp8 has a product, or a use of a weight, that no backend runs.
void check_fp8_products(const Plan& plan, const Program& program);

}  // namespace tp_plan
