#pragma once

#include <optional>
#include <vector>

#include "commands/plan/change.hpp"

// The ways of fine-tuning in less memory that only the user may choose, as they change the numbers.

namespace tp_plan {

/// The same job with LoRA. Nothing if some of the model is frozen already, or it has no config.
std::optional<Change> with_adapters(const Change& given, const SearchRequest& request);

/// Those ways, from the one that departs least from the training that was asked for to the one that
/// departs most. Each has its alternatives, of which the first that fits is the one to offer.
std::vector<std::vector<Change>> smaller_trainings(const Change& given,
                                                   const SearchRequest& request);

}  // namespace tp_plan
