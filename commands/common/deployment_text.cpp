#include "commands/common/deployment_text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "commands/common/table.hpp"
#include "commands/common/workload_text.hpp"
#include "core/units.hpp"
#include "cost/frameworks/target.hpp"

namespace tp_plan {
namespace {

std::vector<std::string> engine_column(const char* title, const Pool& pool,
                                       const ServerMemory& memory, const PoolStats* stats) {
  std::vector<std::string> cells = {
      title,
      with_separators(pool.limits.batched_tokens),
      with_separators(pool.limits.sequences),
      fmt::format("{:g}", pool.limits.memory_share),
      format_bytes(memory.weight_bytes),
      format_bytes(memory.activation_bytes + memory.graph_bytes + memory.other_bytes),
      format_bytes(std::max<std::int64_t>(0, memory.cache_bytes)),
      with_separators(std::max<std::int64_t>(0, memory.cache_tokens))};
  if (stats != nullptr)
    cells.insert(cells.end(),
                 {percent(stats->peak_cache_share), fmt::format("{:.1f}", stats->mean_sequences),
                  percent(stats->busy_share)});
  return cells;
}

}  // namespace

std::string describe_server(const Layout& layout) {
  std::string text = fmt::format("tp={}", layout.tp());
  if (layout.dp > 1) text += fmt::format(" dp={}", layout.dp);
  if (layout.ep > 1) text += fmt::format(" ep={}", layout.ep);
  if (layout.expert_tp > 1 && (layout.ep > 1 || layout.dp > 1))
    text += fmt::format(" expert-tp={}", layout.expert_tp);
  if (layout.pp > 1) text += fmt::format(" pp={}", layout.pp);
  return text;
}

std::string describe_pool(const Pool& pool) {
  return fmt::format("{} × {}", pool.replicas, describe_server(pool.server.layout));
}

std::string describe_deployment(const ServingPlan& plan) {
  if (!plan.prefill) return describe_pool(plan.decode);
  return fmt::format("prefill {}, decode {}", describe_pool(*plan.prefill),
                     describe_pool(plan.decode));
}

std::string deployment_title(const ServingPlan& plan) {
  const Plan& server = plan.decode.server;
  return fmt::format("{} on {} with {}", server.graph.name, plan.cluster.name,
                     server.target->label());
}

std::string requests_text(const ServingPlan& plan) {
  const Load& load = plan.load;
  std::string text = workload_text(plan.decode.server);
  text.replace(0, text.find(' '), "Serving");
  if (load.trace)
    text +=
        fmt::format(" on average, and at most {} in all", with_separators(load.longest_request()));
  if (load.length_spread > 0) text += fmt::format(", each ± {:g}%", 100 * load.length_spread);
  text += "\n" + premises_text(plan.decode.server);
  if (load.shared_prefix > 0)
    text += fmt::format("The cache already holds {:g}% of each prompt\n", 100 * load.shared_prefix);
  if (const Speculation& drafts = plan.speculation; drafts.draft_tokens > 0)
    text += fmt::format("Each step checks {}, and yields {:.2f} tokens on average\n",
                        counted(drafts.draft_tokens, "drafted token"), drafts.tokens_per_step());
  return text;
}

std::string rate_text(double per_s) {
  if (per_s >= 1000) return format_count(per_s);
  const int decimals = per_s > 0 ? 2 - static_cast<int>(std::floor(std::log10(per_s))) : 0;
  return fmt::format("{:.{}f}", per_s, decimals);
}

std::string arrivals_text(const Load& load) {
  const std::string run =
      load.requests > 0 ? ", in a run of " + counted(load.requests, "request") : "";
  switch (load.arrivals) {
    case Arrivals::Closed: return counted(load.users, "user") + run;
    case Arrivals::Burst: return "a burst of " + counted(load.requests, "request");
    case Arrivals::Trace:
      return fmt::format("a trace of {} over {}", counted(std::ssize(*load.trace), "request"),
                         format_seconds(load.trace->back().arrival_s));
    case Arrivals::Poisson:
    case Arrivals::Even: break;
  }
  const char* const how = load.arrivals == Arrivals::Even ? "evenly spaced" : "at random";
  if (load.rate == 0) return fmt::format("requests that arrive {}{}", how, run);
  return fmt::format("{:g} request{} a second, {}{}", load.rate, load.rate == 1 ? "" : "s", how,
                     run);
}

std::string latency_limits_text(const LatencyLimits& limits) {
  std::vector<std::string> parts;
  if (limits.first_token_s) parts.push_back("TTFT within " + format_seconds(*limits.first_token_s));
  if (limits.token_s) parts.push_back("TPOT within " + format_seconds(*limits.token_s));
  if (parts.empty()) return "";
  return (limits.percentile ? fmt::format("p{:g} ", *limits.percentile) : "mean ") +
         join(parts, " and ");
}

std::string latencies_text(const ServingPlan& plan, const ServingPrediction& prediction) {
  const LoadStats& stats = prediction.stats;
  const ServingRanges& ranges = prediction.ranges;
  Table table("<><><");
  table.add({"", "first token (TTFT)", "range", "later ones (TPOT)", "range"});
  const auto range_text = [](double value, double range, const auto& format) {
    return fmt::format("{} to {}", format(value / (1 + range)), format(value * (1 + range)));
  };
  std::vector<std::optional<double>> places = {std::nullopt, 50, 90, 99};
  if (std::ranges::count(places, plan.limits.percentile) == 0)
    places.push_back(plan.limits.percentile);
  std::ranges::sort(places);
  for (const std::optional<double> place : places) {
    const double first_s = stats.first_token.at(place);
    const double later_s = stats.token.at(place);
    table.add({place ? fmt::format("p{:g}", *place) : "mean", format_seconds(first_s),
               range_text(first_s, ranges.first_token, format_seconds),
               later_s > 0 ? format_seconds(later_s) : "none",
               later_s > 0 ? range_text(later_s, ranges.token, format_seconds) : ""});
  }
  std::string text = table.text();
  const std::string rates =
      ranges.throughput > 0
          ? " (" + range_text(stats.tokens_per_s, ranges.throughput, format_count) + ")"
          : "";
  text += fmt::format("  {} tokens/s{}. A request takes {}, and {} are in the system.\n",
                      format_count(stats.tokens_per_s), rates, format_seconds(stats.mean_latency_s),
                      rate_text(stats.mean_in_system));
  if (plan.prefill)
    text += fmt::format("  Handing a request and its cache to the other pool takes {}.\n",
                        format_seconds(stats.mean_transfer_s));
  return text;
}

std::string engines_text(const ServingPlan& plan, const ServingPrediction& prediction) {
  const LoadStats& stats = prediction.stats;
  std::vector<std::vector<std::string>> columns = {
      {"", "max_batched_tokens", "max_sequences", "memory_share", "weights",
       "activations, graphs, context", "KV cache", "  in tokens", "  used at the peak",
       "sequences that run", "busy"}};
  if (plan.prefill && prediction.prefill_memory)
    columns.push_back(engine_column("prefill", *plan.prefill, *prediction.prefill_memory,
                                    prediction.fits ? &stats.prefill : nullptr));
  columns.push_back(engine_column(plan.prefill ? "decode" : "", plan.decode, prediction.memory,
                                  prediction.fits ? &stats.decode : nullptr));
  Table table("<" + std::string(columns.size() - 1, '>'));
  for (std::size_t row = plan.prefill ? 0 : 1; row < columns.back().size(); ++row) {
    std::vector<std::string> cells;
    cells.reserve(columns.size());
    for (const std::vector<std::string>& column : columns) cells.push_back(column[row]);
    table.add(std::move(cells));
  }
  const bool has_ranks =
      plan.decode.server.layout.dp > 1 || (plan.prefill && plan.prefill->server.layout.dp > 1);
  return fmt::format("Each {}, on devices of {}\n{}", has_ranks ? "rank of dp" : "server",
                     format_bytes(prediction.memory.device_bytes), table.text());
}

}  // namespace tp_plan
