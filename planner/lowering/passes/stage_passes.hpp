#pragma once

#include "planner/lowering/program_recorder.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {

/// Runs the passes that finish a stage, once its tasks and its schedule are there.
/// `served_layers` are the stage's layers in inference, and none in training. Returns the buffers'
/// live ranges.
TaskRanges run_stage_passes(ProgramRecorder& emitter, int stage,
                            const std::vector<Segment>& served_layers, int micro_batches);

}  // namespace tp_plan
