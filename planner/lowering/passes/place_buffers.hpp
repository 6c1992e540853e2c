#pragma once

#include "program/program.hpp"

namespace tp_plan {

/// Gives every copy of every buffer its region and offset, so that memory is known exactly and
/// nothing is allocated while running.
void place_buffers(StageProgram& stage_program, int micro_batches);

/// The part of that which depends on the schedule: the offsets of each micro-batch's activation
/// slots.
void place_slots(StageProgram& stage_program, int micro_batches);

}  // namespace tp_plan
