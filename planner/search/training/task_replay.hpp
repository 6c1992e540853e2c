#pragma once

#include <vector>

#include "planner/search/training/step_estimate.hpp"

namespace tp_plan {

/// When each stage ends its tasks. Messages and pairs of passes follow the simulator's rules.
std::vector<double> replay_tasks(const Layout& layout,
                                 const std::vector<std::vector<ScheduledTask>>& stages,
                                 const PipelineTimes& times);

}  // namespace tp_plan
