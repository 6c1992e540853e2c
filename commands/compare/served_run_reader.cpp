#include "commands/compare/served_run_reader.hpp"

#include <fmt/format.h>

#include "commands/plan/load_options.hpp"
#include "planner/search/capacity/servers.hpp"
#include "planner/serving/server_memory.hpp"

namespace tp_plan {
namespace {

Pool pool_of(const PoolPins& pins, const EnginePins& engine, const Load& load, ServerPlans& servers,
             const SearchRequest& request) {
  const auto [shape, replicas] = stated_pool(pins, request.graph.has_experts());
  Pool pool{servers.plan(shape), replicas};
  pool.limits =
      with_pins(with_pins(usual_limits(pool.server, load.longest_prompt()), engine), pins.engine);
  return pool;
}

}  // namespace

ServingPlan read_served_run(const JsonNode& run, const PlanOptions& options,
                            const SearchRequest& request) {
  const Load load = load_of(options);
  if (load.is_open() && load.rate == 0)
    throw InputError("workload: has no load", "state concurrency or request_rate");
  const EnginePins engine = read_engine_pins(run["software"]);
  ServerPlans servers(request);
  const Pins& pins = options.pins;
  const bool has_pools = run.has("layout") && run["layout"].has("decode");
  ServingPlan plan{pool_of(has_pools ? options.load.decode
                                     : PoolPins{pins.tp, pins.pp, pins.dp, pins.ep, pins.expert_tp},
                           engine, load, servers, request)};
  if (has_pools) plan.prefill = pool_of(options.load.prefill, engine, load, servers, request);
  plan.cluster = request.cluster;
  plan.load = load;
  plan.speculation = speculation_of(options);
  if (plan.devices() > request.cluster.devices)
    throw InputError(fmt::format("layout: takes {} GPUs, and the cluster has {}", plan.devices(),
                                 request.cluster.devices),
                     "correct one of them");
  return plan;
}

}  // namespace tp_plan
