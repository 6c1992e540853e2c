#pragma once

#include <string>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// A change to the request, and the best plan that then fits.
struct Remedy {
  std::string change;
  Finalist best;
};

/// The answer when nothing fits.
struct Shortfall {
  Finalist closest;
  std::vector<Remedy> remedies;
};

/// Tries fewer pins, another batch, shorter sequences, LoRA, fp8 for inference, and more devices.
std::vector<Remedy> find_remedies(const SearchRequest& request, const Reporter& reporter);

}  // namespace tp_plan
