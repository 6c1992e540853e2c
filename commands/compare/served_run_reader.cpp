#include "commands/compare/served_run_reader.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/plan/load_options.hpp"
#include "planner/search/capacity/capacity_search.hpp"
#include "planner/search/capacity/servers.hpp"
#include "planner/serving/engine.hpp"
#include "planner/serving/server_memory.hpp"

namespace tp_plan {
namespace {

/// TensorRT-LLM reads whole prompts unless it is told otherwise, so its owners set the budget to
/// one prompt beside the sequences that decode. Other engines keep their own.
EngineLimits limits_of_run(const Plan& server, const Load& load) {
  EngineLimits limits = usual_limits(server, load.longest_prompt());
  if (engine_of(server.target) == Engine::Trtllm)
    limits.batched_tokens =
        load.longest_prompt() +
        (load.users > 0 ? std::min(load.users, limits.sequences) : limits.sequences);
  return limits;
}

Pool pool_of(const PoolPins& pins, const EnginePins& engine, const Load& load, ServerPlans& servers,
             const SearchRequest& request) {
  const auto [shape, replicas] = stated_pool(pins, request.graph.has_experts());
  Pool pool{servers.plan(shape), replicas};
  pool.limits = with_pins(with_pins(limits_of_run(pool.server, load), engine), pins.engine);
  return pool;
}

/// Whether the stated degrees leave no choice on the run's GPUs.
bool is_settled(const PoolPins& pins, const SearchRequest& request) {
  const std::int64_t devices =
      std::int64_t{pins.tp.value_or(1)} * pins.pp.value_or(1) * pins.dp.value_or(1);
  return (devices >= request.cluster.devices || (pins.tp && pins.pp && pins.dp)) &&
         (!request.graph.has_experts() || pins.ep || pins.expert_tp || devices == 1);
}

}  // namespace

ServingPlan read_served_run(const JsonNode& run, const PlanOptions& options,
                            const SearchRequest& request) {
  const Load load = load_of(options);
  if (load.is_open() && load.rate == 0)
    throw InputError("workload: has no load", "state concurrency or request_rate");
  const EnginePins engine = read_engine_pins(run["software"]);
  const Speculation speculation = speculation_of(options);
  const Pins& pins = options.pins;
  const PoolPins degrees{pins.tp, pins.pp, pins.dp, pins.ep, pins.expert_tp, {}, engine};
  const bool has_pools = options.load.prefill.any() || options.load.decode.any();
  if (has_pools && !(options.load.prefill.any() && options.load.decode.any()))
    throw InputError("layout: states only one pool", "state both prefill and decode");
  const bool disaggregates = options.load.disaggregate.value_or(has_pools);
  if (has_pools && !disaggregates)
    throw InputError("layout: states two pools, but disaggregate is off", "leave one of them out");
  if (!has_pools && (disaggregates || !is_settled(degrees, request))) {
    PoolPins of_pool = degrees;
    of_pool.dp.reset();
    const ServingRequest open{request,       load,    speculation, {},
                              disaggregates, degrees, of_pool,     of_pool};
    return CapacitySearch(open).ranked(request.cluster.devices).front().plan;
  }
  ServerPlans servers(request);
  ServingPlan plan{
      pool_of(has_pools ? options.load.decode : degrees, engine, load, servers, request)};
  if (has_pools) plan.prefill = pool_of(options.load.prefill, engine, load, servers, request);
  plan.cluster = request.cluster;
  plan.load = load;
  plan.speculation = speculation;
  if (plan.devices() > request.cluster.devices)
    throw InputError(fmt::format("layout: takes {} GPUs, and the cluster has {}", plan.devices(),
                                 request.cluster.devices),
                     "correct one of them");
  return plan;
}

}  // namespace tp_plan
