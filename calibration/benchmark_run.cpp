#include "calibration/benchmark_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "core/error.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

/// Under both a rate and a cap on users, the one that held the requests back is the load.
bool is_closed_loop(const ServingBenchmark& benchmark) {
  constexpr double kNearlyFull = 0.8;
  if (!benchmark.rate || !benchmark.most_users) return !benchmark.rate;
  const double latency_s = benchmark.first_token_s.value_or(0) +
                           (benchmark.token_s.value_or(0) * (benchmark.mean_output_len - 1));
  return *benchmark.rate * latency_s > kNearlyFull * *benchmark.most_users;
}

bool replays_trace(const Load& load, const ServingBenchmark& benchmark) {
  constexpr double kSameLength = 0.05;
  return load.trace && std::ssize(*load.trace) == benchmark.requests &&
         std::abs((benchmark.mean_input_len / static_cast<double>(load.input_len)) - 1) <
             kSameLength;
}

Load measured_load(Load load, const ServingBenchmark& benchmark) {
  if (replays_trace(load, benchmark)) return load;
  load.trace = nullptr;
  load.requests = benchmark.requests;
  load.input_len = std::llround(benchmark.mean_input_len);
  load.output_len = std::llround(benchmark.mean_output_len);
  if (load.longest_request() > kMaxSeqLen)
    throw InputError(
        fmt::format("{}: its requests have more than {} tokens", benchmark.name, kMaxSeqLen),
        "check total_input_tokens and total_output_tokens against completed");
  const bool is_closed = is_closed_loop(benchmark);
  const Arrivals open = benchmark.is_even ? Arrivals::Even : Arrivals::Poisson;
  load.arrivals = is_closed ? Arrivals::Closed : open;
  const auto requests = static_cast<int>(load.requests);
  load.users = is_closed ? std::min(requests, benchmark.most_users.value_or(requests)) : 0;
  load.rate = is_closed ? 0 : benchmark.rate.value_or(0);
  return load;
}

}  // namespace

RunCase benchmark_run(ServingPlan plan, const ServingBenchmark& benchmark) {
  plan.load = measured_load(plan.load, benchmark);
  const Plan& server = plan.decode.server;
  RunCase run;
  run.request = {server.graph, plan.cluster, server.target, server.workload};
  run.software = software_of(server.target);
  run.observed = {.fitted = true,
                  .first_token_s = benchmark.first_token_s,
                  .token_s = benchmark.token_s,
                  .tokens_per_s = benchmark.tokens_per_s};
  run.served = std::make_shared<const ServingPlan>(std::move(plan));
  return run;
}

ServingPlan moved_to(ServingPlan plan, const Cluster& cluster) {
  if (cluster.devices < plan.devices())
    throw InputError(fmt::format("--cluster: has {} devices, and the plan takes {}",
                                 cluster.devices, plan.devices()),
                     "name a cluster with that many, or plan again");
  plan.cluster = cluster;
  const auto move = [&](Plan& server) {
    server.cluster = on_same_hosts(cluster, server.layout.devices());
    server.target = fitted_target(software_of(server.target), cluster);
    if (const auto fault = workload_fault(server.graph, server.cluster, server.workload))
      throw InputError("--cluster: " + fault->problem, "plan again for that cluster");
  };
  move(plan.decode.server);
  if (plan.prefill) move(plan.prefill->server);
  return plan;
}

}  // namespace tp_plan
