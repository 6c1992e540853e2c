#include "planner/serving/serving_prediction.hpp"

#include <algorithm>
#include <cmath>

#include "cost/error_range.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

ServerPool server_pool(const PricedPool& priced) {
  const Pool& pool = priced.pool;
  const SchedulerRules rules = scheduler_rules(priced.costs.platform().target, pool.limits);
  return {&priced.costs,        rules, priced.memory.cache, pool.replicas, pool.server.layout.dp,
          pool.server.layout.pp};
}

/// A cache passes as messages between the pools' ranks, over the links that join all their GPUs.
/// Each rank of the narrower server sends or receives its share.
void add_transfer(const PricedPool& decode, const PricedPool& prefill, const Cluster& cluster,
                  ServingSystem& system) {
  const int devices = decode.pool.devices() + prefill.pool.devices();
  Shape span{2};
  for (const Link& link : cluster.links) {
    if (cluster.spans_all(link) || devices <= link.devices) break;
    span = Shape{1} + span;
  }
  const auto seconds = [&](double bytes) {
    return library_seconds({CommKind::SendReceive, DType::Byte, span, std::llround(bytes)},
                           cluster);
  };
  const auto width = [](const PricedPool& priced) {
    const Layout& layout = priced.pool.server.layout;
    return static_cast<double>(layout.tp() * layout.pp);
  };
  const BlockPool& cache = decode.memory.cache;
  const auto blocks =
      static_cast<double>(cache.blocks_for(inference_of(decode.pool.server.workload).input_len));
  const double bytes = blocks * static_cast<double>(cache.block_bytes) *
                       std::max(1.0, width(decode) / width(prefill));
  const Target& target = decode.costs.platform().target;
  system.transfer_latency_s = seconds(1) + target[Coefficient::HandOverDelay];
  system.block_transfer_s =
      target[Coefficient::CacheTransfer] * (seconds(bytes) - seconds(1)) / blocks;
}

}  // namespace

SchedulerRules scheduler_rules(const Target& target, const EngineLimits& limits) {
  const Traits& traits = target.traits;
  return {limits.batched_tokens, limits.sequences, traits.mixes_prompts,
          target[Coefficient::ReservedShare], traits.looks_ahead};
}

ServingSystem serving_system(const PricedPool& decode, const std::optional<PricedPool>& prefill,
                             const Cluster& cluster, const Speculation& speculation) {
  ServingSystem system{.decode = server_pool(decode), .speculation = speculation};
  const Target& target = decode.costs.platform().target;
  system.request_delay_s = target[Coefficient::RequestDelay];
  system.prompt_token_delay_s = target[Coefficient::PromptTokenDelay];
  system.request_host_s = target[Coefficient::RequestHost];
  if (!prefill) return system;
  system.prefill = server_pool(*prefill);
  add_transfer(decode, *prefill, cluster, system);
  return system;
}

std::int64_t requests_for_tail(const LatencyLimits& limits) {
  constexpr double kInTail = 160;
  constexpr double kMost = 16384;
  if (!limits.percentile || !limits.first_token_s) return 0;
  return std::llround(std::min(kMost, kInTail / std::max(1e-9, 1 - (*limits.percentile / 100))));
}

ServingPrediction predict_serving(const ServingPlan& plan, ServingLog* log) {
  std::optional<IterationCosts> prefill;
  if (plan.prefill) prefill.emplace(plan.prefill->server);
  return predict_serving(plan, IterationCosts(plan.decode.server, plan.speculation),
                         prefill ? &*prefill : nullptr, log);
}

ServingPrediction predict_serving(const ServingPlan& plan, const IterationCosts& decode_costs,
                                  const IterationCosts* prefill_costs, ServingLog* log) {
  ServingPrediction unfit;
  unfit.memory = server_memory(plan.decode.server, plan.decode.limits, plan.speculation);
  bool fits = unfit.memory.holds(plan.load.longest_request());
  std::optional<PricedPool> prefill;
  if (plan.prefill) {
    const ServerMemory& memory = unfit.prefill_memory.emplace(
        server_memory(plan.prefill->server, plan.prefill->limits, plan.speculation));
    fits = fits && memory.holds(plan.load.longest_prompt());
    prefill.emplace(*plan.prefill, *prefill_costs, memory);
  }
  if (!fits) return unfit;
  return predict_load({plan.decode, decode_costs, unfit.memory}, prefill, plan.cluster, plan.load,
                      plan.speculation, std::nullopt, requests_for_tail(plan.limits), log);
}

ServingPrediction predict_load(const PricedPool& decode, const std::optional<PricedPool>& prefill,
                               const Cluster& cluster, const Load& load,
                               const Speculation& speculation,
                               std::optional<double> known_saturated_rate,
                               std::int64_t least_measured, ServingLog* log) {
  ServingPrediction prediction{.fits = true, .memory = decode.memory};
  if (prefill) prediction.prefill_memory = prefill->memory;
  const auto range = [&](JobKind kind) { return error_range(decode.costs.platform(), kind).time; };
  prediction.ranges = {range(JobKind::FirstToken), range(JobKind::Token),
                       range(JobKind::Throughput)};
  const ServingSystem system = serving_system(decode, prefill, cluster, speculation);
  double most = INFINITY;
  if (load.is_open() && load.requests == 0)
    prediction.saturated_rate = most =
        known_saturated_rate ? *known_saturated_rate : saturated_rate(system, load);
  prediction.is_overloaded = load.rate > most;
  prediction.stats = prediction.is_overloaded ? serve_overload(system, load, most, log)
                                              : serve(system, load, log, least_measured);
  // Below saturation, all that arrives is answered.
  if (prediction.saturated_rate && !prediction.is_overloaded) prediction.ranges.throughput = 0;
  return prediction;
}

}  // namespace tp_plan
