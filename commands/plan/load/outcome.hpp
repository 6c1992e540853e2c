#pragma once

#include <optional>
#include <string>
#include <vector>

#include "commands/plan/options.hpp"
#include "planner/search/capacity/capacity_search.hpp"

namespace tp_plan {

/// A change to the options, and the deployment that they then give.
struct LoadRemedy {
  std::string change;
  std::string command;  // with that change; empty if a cluster file would have to be edited
  ServingCandidate best;
};

struct LoadSweepPoint {
  int devices = 0;
  std::optional<ServingCandidate> best{};  // it need not keep the limits
  std::string obstacle{};                  // why it is no answer, if it is none
};

/// What `plan --task serve` has found.
struct LoadOutcome {
  /// Best first. All keep the limits, unless none does: then this is the closest alone.
  std::vector<ServingCandidate> ranked{};
  /// The best of the other way, aggregated or not, if none of that way keeps the limits.
  std::optional<ServingCandidate> other_way{};
  bool seeks_rate = false;
  int devices = 0;  // on offer
  std::vector<ServingCandidate> front{};
  /// On a mixed cluster, the best deployment of each other kind of GPU that has one.
  std::vector<ServingCandidate> other_kinds{};
  int shapes = 0;
  int estimated = 0;
  int simulated = 0;
  // The answers to further questions.
  bool asks_fewest = false;
  int most_devices = 0;  // that were tried for that
  std::optional<int> fewest_of_other_way{};
  std::vector<LoadSweepPoint> sweep{};
  std::optional<double> price{};
  std::vector<LoadRemedy> remedies{};

  [[nodiscard]] const ServingCandidate& headline() const { return ranked.front(); }
  [[nodiscard]] bool is_yes() const { return !ranked.empty() && headline().keeps(); }
};

struct LoadAim {
  bool wants_closest = true;  // otherwise a hopeless search ends early, and ranks nothing
  bool wants_front = false;
  bool wants_fewest = false;
  bool may_grow = true;  // whether the fewest devices may be more than the cluster has
};

LoadOutcome find_deployment(ServingRequest request, const LoadAim& aim = {});

/// The same from the options. Each kind of GPU of a mixed cluster is searched by itself.
LoadOutcome find_deployment(const PlanOptions& options, const Cluster& cluster, LoadAim aim = {},
                            const Reporter& reporter = {});

/// The best deployment on each of these counts of the cluster's devices.
std::vector<LoadSweepPoint> sweep_deployments(const PlanOptions& options, const Cluster& cluster,
                                              const std::vector<int>& counts,
                                              const Reporter& reporter);

/// Why a deployment is no answer, such as "it misses the limits". Empty if it is one.
std::string shortfall_of(const ServingCandidate& candidate);

}  // namespace tp_plan
