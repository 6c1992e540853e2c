#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/parallel.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

/// The best that one target can do.
struct TargetOffer {
  std::string target;
  std::optional<Candidate> best{};
  std::string obstacle{};  // Why there is no plan, if there is none.
};

/// Plans the request, with its pins, for each of the frameworks that most people use for its task.
/// It starts at once, on the cores that the main search leaves idle.
class OfferSearch {
 public:
  explicit OfferSearch(const SearchRequest& request);
  std::vector<TargetOffer> finish(const Reporter& reporter) &&;

 private:
  std::vector<std::string> targets_;
  std::vector<TargetOffer> offers_;
  BackgroundWork work_;
};

/// The target of a request that names none: `native` where that runs, and else a framework.
std::string usual_target(const SearchRequest& request, const Reporter& reporter);

}  // namespace tp_plan
