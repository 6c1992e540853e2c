#pragma once

#include <vector>

#include "planner/lowering/program_recorder.hpp"

namespace tp_plan {

/// Rewrites a layer for the native backend on GPUs, so that it takes fewer launches and less
/// traffic. `loops` hold all its instructions, the forward pass first, and `first_buffer` is the
/// first that they allocated.
///
///   gate = matmul x, w            both = matmul x, w and the rows after it
///   up = matmul x, w+512    =>    y = activation both, both+64
///   y = activation gate, up       sum = matmul y, down, residual
///   z = matmul y, down
///   sum = add residual, z
///
/// Products in fp8 then get their workspace, and the scale of a weight that is stored in fp8.
void fuse_kernels(const std::vector<Loop*>& loops, int first_buffer, const Block& block,
                  ProgramRecorder& emitter);

}  // namespace tp_plan
