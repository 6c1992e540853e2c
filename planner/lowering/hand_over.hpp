#pragma once

#include "planner/lowering/chunk_lowering.hpp"

namespace tp_plan {

/// Adds the tasks in which `chunk` and the next one, on the same stage, receive from each other.
void add_hand_over(int chunk, ChunkTasks& earlier, ChunkTasks& later, ProgramRecorder& emitter);

}  // namespace tp_plan
