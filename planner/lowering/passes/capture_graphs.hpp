#pragma once

#include "planner/plan.hpp"
#include "program/program.hpp"

namespace tp_plan {

/// Marks the instructions that another framework replays from CUDA graphs, so that the host does
/// not launch them, and adds the memory of the graphs' pool. The buffers must have their places.
void capture_graphs(StageProgram& stage_program, const Plan& plan);

/// The same for a serving engine, which replays its decode steps.
void capture_decode_steps(StageProgram& stage_program);

}  // namespace tp_plan
