#pragma once

#include "core/program.hpp"

namespace tp_plan {

/// Gives every copy of every buffer its region and offset, so that memory is known exactly and
/// nothing is allocated while running.
void place_in_arena(Role& role, int micro_batches);

}  // namespace tp_plan
