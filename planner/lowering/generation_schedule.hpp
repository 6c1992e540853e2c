#pragma once

#include "core/program.hpp"

namespace tp_plan {

/// For a stage that has one body for each phase of a pass that it takes part in.
std::vector<ScheduleEntry> generation_schedule(const std::vector<Body>& bodies,
                                               const Generation& generation,
                                               int prefill_micro_batches, int stages);

}  // namespace tp_plan
