#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/search/search.hpp"

namespace tp_plan {

/// A change to the options, and the plan that they then give.
struct Remedy {
  std::string change;
  std::string command;  // with that change; empty if a cluster file would have to be edited
  Candidate best;
  std::string cost{};  // What it changes in the training's numbers, if anything.
};

struct PlanOutcome {
  /// If plans fit but none keeps its headroom, the one with the most spare memory is ranked.
  SearchResult search;
  std::optional<Candidate> closest{};  // Set if no plan fits and keeps the limits.
  int devices = 0;                     // In the cluster, whether the plan uses them or not.
  // Only inference has these two.
  int most_sequences = 0;  // The most that the headline's layout has memory for.
  /// If each kind of GPU serves as a pool of its own, these are the plans of the pools other than
  /// the headline's.
  std::vector<Candidate> other_pools{};
  // `add_remedies` sets these.
  std::string idle_reason{};
  std::vector<Remedy> remedies{};

  /// The plan to show: the best, or else the one that comes closest to fitting.
  [[nodiscard]] const Candidate& headline() const {
    return closest ? *closest : search.ranked.front();
  }
  /// The best plan, any that is faster but riskier, and then the other runners-up.
  [[nodiscard]] std::vector<Candidate> ranking() const;
  [[nodiscard]] int idle_devices() const;
};

/// `known` is the result of `search(request)`, if the caller has it.
PlanOutcome find_plan(const SearchRequest& request, const Reporter& reporter = {},
                      std::optional<SearchResult> known = {});

/// The plan that `find_plan` would rank first, if any. This is faster, as it looks for no
/// runners-up.
std::optional<Candidate> fastest_fit(SearchRequest request);

}  // namespace tp_plan
