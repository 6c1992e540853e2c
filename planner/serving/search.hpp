#pragma once

#include "planner/search/search.hpp"

// `search` and `smallest_plan`, for inference.

namespace tp_plan {

SearchResult search_serving(const SearchRequest& request, const Reporter& reporter);
Finalist closest_serving_plan(const SearchRequest& request);

}  // namespace tp_plan
