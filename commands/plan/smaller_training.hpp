#pragma once

#include <optional>
#include <vector>

#include "commands/plan/change.hpp"

// The ways of training in less memory that the search leaves to the user. Most change the numbers.

namespace tp_plan {

/// The same job with LoRA. Nothing if some of the model is frozen already, or it has no config.
std::optional<Change> with_adapters(const Change& given, const SearchRequest& request);

/// The chunked loss and offload on the native backend, cheapest first. None for another target.
std::vector<Change> native_savings(const Change& given, const SearchRequest& request);

/// All the ways, from the one that departs least from the training that was asked for to the one
/// that departs most. Each has its alternatives, of which the first that fits is the one to offer.
std::vector<std::vector<Change>> smaller_trainings(const Change& given,
                                                   const SearchRequest& request);

}  // namespace tp_plan
