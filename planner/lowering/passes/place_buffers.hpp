#pragma once

#include "simulator/liveness.hpp"

namespace tp_plan {

/// Gives every copy of every buffer its region and offset, so that memory is known exactly and
/// nothing is allocated while running. Returns the live ranges that it went by.
TaskRanges place_buffers(StageProgram& stage_program, int micro_batches);

/// The part of that which a profile of layers reads: all regions, and the scratch buffers' offsets.
TaskRanges place_scratch_buffers(StageProgram& stage_program);

/// The part of that which depends on the schedule: the offsets of each micro-batch's activation
/// slots.
void place_slots(StageProgram& stage_program, int micro_batches);

}  // namespace tp_plan
