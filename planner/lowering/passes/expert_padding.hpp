#pragma once

#include <cstdint>

#include "planner/lowering/emitter.hpp"

namespace tp_plan {

/// The bytes by which a serving engine pads one rank's matrices of an `experts` operator, so that
/// they fill the tiles of the kernel that vLLM chooses for them.
std::int64_t expert_padding_bytes(const Operator& experts, const Emitter& emitter);

}  // namespace tp_plan
