#pragma once

#include <vector>

#include "cost/measured_layouts.hpp"
#include "planner/search/search.hpp"

// What the owner of a cluster has measured outranks what the model predicts.

namespace tp_plan {

/// The plan as a cluster file remembers it, still without an outcome.
MeasuredLayout measured_layout_of(const Plan& plan);

/// Corrects the prediction by what has been measured on the plan's cluster.
void apply_measurements(const Plan& plan, Prediction& prediction);

/// The request, narrowed to that launch alone.
SearchRequest pinned_to(const MeasuredLayout::Launch& launch, SearchRequest request);

/// The request, narrowed to each layout of its job that has run and that its pins allow. Bounds
/// would rule out one that is faster than the model thinks.
std::vector<SearchRequest> measured_requests(const SearchRequest& request);

}  // namespace tp_plan
