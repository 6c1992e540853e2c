#pragma once

#include <compare>
#include <vector>

#include "planner/search/capacity/server_catalog.hpp"

namespace tp_plan {

/// The highest rate that is recommended, as a share of the one at which a deployment is saturated.
constexpr double kHighestLoad = 0.95;

/// The servers of a deployment, and how many it has of each.
struct Arrangement {
  const TunedServer* decode = nullptr;
  int replicas = 1;
  const TunedServer* prefill = nullptr;
  int prefill_replicas = 0;

  [[nodiscard]] int devices() const {
    return (replicas * decode->devices()) +
           (prefill != nullptr ? prefill_replicas * prefill->devices() : 0);
  }
  [[nodiscard]] bool has_pipeline() const {
    return decode->shape().pp > 1 || (prefill != nullptr && prefill->shape().pp > 1);
  }
  [[nodiscard]] bool fits() const {
    return decode->curve && (prefill == nullptr || prefill->curve);
  }
  /// The load must outlive the result.
  [[nodiscard]] SteadyDeployment steady(const Load& load, std::optional<double> percentile) const;
  /// Whether the two differ at most in their replicas and their engines' limits.
  [[nodiscard]] bool is_like(const Arrangement& other) const;

  friend bool operator==(const Arrangement&, const Arrangement&) = default;
};

/// How well a deployment answers a question. Less is better, in the order of the members.
struct Merit {
  double overload = 1;  // the load over what it can answer, if that is more than 1
  double strain = 1;    // the same for the limits on latency
  double cost = 0;      // the inverse of the rate that is sought, or else the mean latency

  [[nodiscard]] bool keeps() const { return overload <= 1 && strain <= 1; }
  friend auto operator<=>(const Merit&, const Merit&) = default;
};

/// What deployments are compared by. If the load is open and has no rate, that is sought.
struct Question {
  Load load{};
  LatencyLimits limits{};

  [[nodiscard]] bool seeks_rate() const { return load.is_open() && load.rate == 0; }
};

struct Estimated {
  Arrangement arrangement;
  Merit merit;
  Merit hope;  // if the estimate is too bleak by as much as it can be
};

Estimated estimate(const Arrangement& arrangement, const Question& question);

/// The deployments on at most so many devices whose servers fit, best first. With separate pools,
/// these are only the best few for each pair of servers, unless the request forbids pruning.
std::vector<Estimated> list_arrangements(ServerCatalog& catalog, const Question& question,
                                         int devices, bool disaggregates);

/// The fewest replicas that the pins allow.
int least_replicas(const ServingRequest& request, const TunedServer& server);

/// The same two kinds of server, so many steps toward more of them for prefill and fewer for
/// decoding.
std::optional<Arrangement> next_split(const ServingRequest& request, Arrangement arrangement,
                                      const Load& load, int devices, int steps);

}  // namespace tp_plan
