#pragma once

#include <string>

#include "commands/plan/load/outcome.hpp"

namespace tp_plan {

/// The whole answer of `plan --task serve`.
std::string load_text(const LoadOutcome& outcome, const PlanOptions& options);

/// A sentence on what keeps the deployment from taking more load; empty if nothing is near.
std::string binding_text(const ServingCandidate& candidate, bool is_highest_rate);

/// A sentence that holds the best deployment with separate pools against the best without. Empty
/// if only one way was searched.
std::string ways_text(const LoadOutcome& outcome);

/// Why a load that is near saturation is no answer.
std::string fullness_text(const ServingCandidate& candidate);

}  // namespace tp_plan
