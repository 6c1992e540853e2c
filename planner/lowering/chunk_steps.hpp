#pragma once

#include <array>
#include <vector>

#include "planner/lowering/stage_state.hpp"

namespace tp_plan {

/// Where in the role a chunk's body for each phase is.
struct ChunkBodies {
  std::array<int, kEnumSize<Phase>> usual{};
  std::array<int, kEnumSize<Phase>> last{};  // for the last micro-batch
};

/// Adds the bodies in which a micro-batch passes through a chunk, and on to other stages.
ChunkBodies lower_chunk(int chunk, const std::vector<std::vector<Segment>>& chunks,
                        StageState& state, RecordingSink& sink);

}  // namespace tp_plan
