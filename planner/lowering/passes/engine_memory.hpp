#pragma once

#include "planner/lowering/program_recorder.hpp"

namespace tp_plan {

/// What the engine's weights take on a stage beyond the model's parameters.
double added_weight_bytes(const std::vector<Segment>& segments, const Emitter& emitter);

/// Declares what a serving engine keeps on a stage besides the weights and caches of its layers.
void add_engine_memory(const std::vector<Segment>& segments, ProgramRecorder& emitter);

}  // namespace tp_plan
