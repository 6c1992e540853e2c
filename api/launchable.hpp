#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

struct Narrowing {
  SearchRequest request;
  Finalist best;
  std::string obstacle;            // of the plan that was best before
  std::vector<std::string> flags;  // that have been pinned
};

/// If the request's target has an export that refuses `best`: the request with the pins that lead
/// to a launch. Nothing if there are none, or if they contradict its own.
std::optional<Narrowing> narrowed_for_export(const SearchRequest& request, const Finalist& best);

}  // namespace tp_plan
