#pragma once

#include "commands/plan/load/outcome.hpp"

namespace tp_plan {

/// The changes to the options with which a deployment keeps the limits, where `outcome` has none
/// that does. Each has been tried.
std::vector<LoadRemedy> load_remedies(const PlanOptions& options, const Cluster& cluster,
                                      const LoadOutcome& outcome, const Reporter& reporter);

}  // namespace tp_plan
