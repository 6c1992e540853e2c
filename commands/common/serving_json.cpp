#include "commands/common/serving_json.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace tp_plan {
namespace {

Json server_memory_json(const ServerMemory& memory) {
  return {{"device_bytes", memory.device_bytes},         {"weight_bytes", memory.weight_bytes},
          {"activation_bytes", memory.activation_bytes}, {"graph_bytes", memory.graph_bytes},
          {"other_bytes", memory.other_bytes},           {"cache_bytes", memory.cache_bytes},
          {"cache_tokens", memory.cache_tokens}};
}

Json pool_stats_json(const PoolStats& stats) {
  return {{"busy_share", stats.busy_share},
          {"mean_sequences", stats.mean_sequences},
          {"peak_cache_share", stats.peak_cache_share},
          {"cache_wait_share", stats.cache_wait_share},
          {"sequence_wait_share", stats.sequence_wait_share},
          {"preemptions", stats.preemptions}};
}

void add_figure(const std::string& name, const char* unit, double value, double range, Json& all) {
  all[name + unit] = value;
  all["ranges"][name + unit] = {value / (1 + range), value * (1 + range)};
}

void add_latencies(const std::string& name, const Latencies& latencies, double range,
                   std::optional<double> percentile, Json& all) {
  const auto at = [&](double place) { return latencies.seconds.empty() ? 0 : latencies.at(place); };
  add_figure(name, "_s", latencies.mean_s, range, all);
  add_figure(name, "_median_s", at(50), range, all);
  add_figure(name, "_p99_s", at(99), range, all);
  if (percentile) add_figure(name, "_percentile_s", at(*percentile), range, all);
}

}  // namespace

Json serving_prediction_json(const ServingPlan& plan, const ServingPrediction& prediction) {
  Json all = {{"fits", prediction.fits},
              {"devices", plan.devices()},
              {"kv_tokens", std::max<std::int64_t>(0, prediction.memory.cache_tokens)}};
  if (prediction.fits) {
    const LoadStats& stats = prediction.stats;
    const ServingRanges& ranges = prediction.ranges;
    add_latencies("first_token", stats.first_token, ranges.first_token, plan.limits.percentile,
                  all);
    add_latencies("token", stats.token, ranges.token, plan.limits.percentile, all);
    add_figure("tokens", "_per_s", stats.tokens_per_s, ranges.throughput, all);
    add_figure("requests", "_per_s", stats.requests_per_s, ranges.throughput, all);
    all["total_s"] = stats.mean_latency_s;
    all["requests_in_system"] = stats.mean_in_system;
    all["overloaded"] = prediction.is_overloaded;
    if (prediction.saturated_rate) all["saturated_requests_per_s"] = *prediction.saturated_rate;
    all["scheduler"] = pool_stats_json(stats.decode);
    if (plan.prefill) {
      all["prefill_scheduler"] = pool_stats_json(stats.prefill);
      all["transfer_s"] = stats.mean_transfer_s;
    }
  }
  all["memory"] = server_memory_json(prediction.memory);
  if (prediction.prefill_memory)
    all["prefill_memory"] = server_memory_json(*prediction.prefill_memory);
  return all;
}

}  // namespace tp_plan
