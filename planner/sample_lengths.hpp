#pragma once

#include "planner/plan.hpp"

// Samples that are shorter than a sequence. Their lengths are taken to be spread evenly around
// their mean, as widely as 0 and the sequence's length allow.

namespace tp_plan {

/// The window under which causal attention on a whole sequence sees as many keys as it does on
/// packed samples; 0 if samples are not packed.
std::int64_t packed_window(const Workload& workload);

/// The plan of a typical step. Padded micro-batches are as long as their longest sample, so that
/// step is shorter than the one which needs the most memory.
Plan at_usual_length(Plan plan);

/// The tokens of a step that are no padding.
double real_tokens(const Workload& workload);

}  // namespace tp_plan
