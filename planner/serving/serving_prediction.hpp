#pragma once

#include "planner/serving/iteration_costs.hpp"
#include "planner/serving/server_memory.hpp"
#include "simulator/requests/serve.hpp"

namespace tp_plan {

/// A pool with what has been worked out for its server. It owns neither.
struct PricedPool {
  const Pool& pool;
  const IterationCosts& costs;
  const ServerMemory& memory;
};

SchedulerRules scheduler_rules(const Target& target, const EngineLimits& limits);

/// What the request simulator takes. `cluster` has the links between the pools, and the costs must
/// outlive the result.
ServingSystem serving_system(const PricedPool& decode, const std::optional<PricedPool>& prefill,
                             const Cluster& cluster, const Speculation& speculation);

/// Four in five measured deployments lay within a factor of 1 + this of each predicted figure.
struct ServingRanges {
  double first_token = 0;
  double token = 0;
  double throughput = 0;
};

struct ServingPrediction {
  bool fits = false;  // if false, there are no `stats`
  ServerMemory memory{};
  std::optional<ServerMemory> prefill_memory{};
  /// For an endless open load, the most requests a second that the deployment can answer.
  std::optional<double> saturated_rate{};
  /// The load is endless and above that rate, so its queue grows without end. The throughput is
  /// then the saturated one, and the latencies are those of a deployment that has just filled.
  bool is_overloaded = false;
  LoadStats stats{};
  ServingRanges ranges{};
};

/// The requests of an endless load that must be measured to judge the limits, or 0 if the usual
/// number does. A queue's slowest requests come in rare bursts, which a short run can miss.
std::int64_t requests_for_tail(const LatencyLimits& limits);

/// What is to be expected of the plan under its load.
ServingPrediction predict_serving(const ServingPlan& plan, ServingLog* log = nullptr);

/// The same for pools that are known to fit. An endless open load takes a simulation more unless
/// its `saturated_rate` is known.
ServingPrediction predict_load(const PricedPool& decode, const std::optional<PricedPool>& prefill,
                               const Cluster& cluster, const Load& load,
                               const Speculation& speculation,
                               std::optional<double> known_saturated_rate = {},
                               std::int64_t least_measured = 0, ServingLog* log = nullptr);

/// As `predict_serving` above, with costs that are already lowered. `prefill_costs` is null without
/// such a pool.
ServingPrediction predict_serving(const ServingPlan& plan, const IterationCosts& decode_costs,
                                  const IterationCosts* prefill_costs, ServingLog* log = nullptr);

}  // namespace tp_plan
