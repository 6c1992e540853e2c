#pragma once

#include <optional>

#include "commands/plan/load/outcome.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// A deployment's `layout` in the form of a measured run, its `settings` and its `prediction`.
/// `price` is that of a device for an hour.
Json deployment_document(const ServingCandidate& candidate, std::optional<double> price = {});

Json load_document(const LoadOutcome& outcome);

/// What a million generated tokens cost.
double cost_of_million(const ServingCandidate& candidate, double price);

}  // namespace tp_plan
