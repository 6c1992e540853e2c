#pragma once

#include <array>
#include <vector>

#include "planner/lowering/stage_state.hpp"

namespace tp_plan {

/// For each phase, the index of a chunk's task among the tasks of its stage.
struct ChunkTasks {
  std::array<int, kEnumSize<Phase>> usual{};
  std::array<int, kEnumSize<Phase>> last{};  // for the last micro-batch
  /// What each message would carry that instead stays on the stage, at the turn of a V.
  std::array<std::vector<Operand>, kEnumSize<Phase>> kept{};
};

/// Adds the tasks in which a micro-batch passes through a chunk, and on to other stages.
ChunkTasks lower_chunk(int chunk, const std::vector<std::vector<Segment>>& chunks,
                       StageState& state, ProgramRecorder& emitter);

}  // namespace tp_plan
