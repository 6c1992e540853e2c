#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/search/capacity/server_catalog.hpp"
#include "planner/search/capacity/trials.hpp"

// The search for a deployment under a load. Every arrangement of servers is estimated, those that
// could win are simulated, and the engine's limits of the best are then moved while that pays.

namespace tp_plan {

class CapacitySearch {
 public:
  /// The request must outlive it. Its cluster is the largest that may be asked about.
  explicit CapacitySearch(const ServingRequest& request)
      : request_(request), catalog_(request), trials_(request) {}

  /// The best deployments on at most so many devices, best first, whether they keep the limits or
  /// not: a few of each way, aggregated or not, that differ in their servers.
  /// Where nothing fits, it is the one that comes closest. Pins that allow no deployment are an
  /// InputError.
  std::vector<ServingCandidate> ranked(int devices);

  /// Whether the estimates leave a chance that a deployment keeps the limits.
  bool has_hope(int devices);

  /// The fewest devices, up to the cluster's, on which a deployment answers the load and keeps the
  /// limits. Without a load, they are the fewest that keep the limits for a single user.
  /// With `only_way`, separate pools are the only way that is tried, or are not tried.
  std::optional<int> fewest_devices(std::optional<bool> only_way = {});

  /// The Pareto fronts of tokens a second for a user against tokens a second for a device, the
  /// aggregated one first. Each point is a closed loop, and each front starts with its fastest
  /// user.
  std::vector<ServingCandidate> fronts(int devices);

  [[nodiscard]] int shapes() const { return catalog_.shapes(); }
  [[nodiscard]] int estimated() const { return estimated_; }
  [[nodiscard]] int simulated() const { return trials_.simulated(); }

 private:
  /// Whether pools are separate, for each way that the pins leave open.
  std::vector<bool> ways();
  std::vector<Trial> best_of_way(const Question& question, int devices, bool disaggregates);
  /// Simulates the first of `open` that differ in their servers, and takes them off that list.
  void try_promising(std::vector<Estimated>& open, const Question& question,
                     std::vector<Trial>& ranked);
  /// Simulates those of `open` that could still beat the first of `ranked`.
  void try_challengers(const std::vector<Estimated>& open, const Question& question,
                       std::vector<Trial>& ranked);
  /// The best trials of these ways together, with the best first.
  std::vector<Trial> best_of(const Question& question, int devices, const std::vector<bool>& ways);
  /// Moves servers between the two pools while that pays, as the estimate misjudges tails.
  void resplit(Trial& best, const Question& question, int devices);
  /// Separate pools fill the devices, though only one binds. This takes fewer while the rate stays.
  void trim(Trial& best, const Question& question);
  std::optional<Trial> any_keeping(const Question& question, int devices, bool disaggregates);
  /// Moves the limits of its engines while that pays, until the trials have done that much work.
  void tune(Trial& best, const Question& question, std::int64_t most_work);
  ServingCandidate roomiest(int devices);

  const ServingRequest& request_;
  ServerCatalog catalog_;
  Trials trials_;
  std::optional<Arrangement> proven_;  // what `fewest_devices` has found to keep the limits
  int estimated_ = 0;
};

}  // namespace tp_plan
