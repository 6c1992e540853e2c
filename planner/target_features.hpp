#pragma once

#include <string>

#include "planner/plan.hpp"

// The choices of fine-tuning that only some targets have. A target's file lists them as `features`.

namespace tp_plan {

/// The first choice of the workload that the target lacks, as the flag that asks for it; empty if
/// it has them all.
std::string missing_feature(const Target& target, const Workload& workload);

/// Why the target refuses this ZeRO stage with the workload's offload; empty if it does not.
std::string offload_obstacle(const Target& target, const Workload& workload, const Layout& layout);

}  // namespace tp_plan
