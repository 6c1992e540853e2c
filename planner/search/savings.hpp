#pragma once

#include <vector>

#include "planner/search/search.hpp"

// Offload, the chunked loss and recomputed experts change every layer's profile, so each
// combination of them is searched as a request of its own.

namespace tp_plan {

/// The request with each combination that its pins leave open and its target has, plainest first.
/// Throws an InputError if the other pins contradict a pinned one.
std::vector<SearchRequest> with_each_saving(const SearchRequest& request);

}  // namespace tp_plan
