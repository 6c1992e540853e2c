#pragma once

#include <CLI/CLI.hpp>

#include "api/planning.hpp"

namespace tp_plan {

/// The model, the cluster, the workload and the pins.
void add_planning(CLI::App& command, PlanOptions& options);

}  // namespace tp_plan
