#include "commands/plan/load/text.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "commands/common/deployment_text.hpp"
#include "commands/common/table.hpp"
#include "commands/plan/load/json.hpp"
#include "core/arithmetic.hpp"
#include "core/units.hpp"
#include "planner/search/capacity/front.hpp"

namespace tp_plan {
namespace {

/// Deployments, one in each row after its label.
class DeploymentTable {
 public:
  DeploymentTable(const std::string& title, const LoadOutcome& outcome)
      : table_(outcome.price ? "<>>>>>>><" : "<>>>>>><"), price_(outcome.price) {
    const auto percentile = outcome.headline().plan.limits.percentile;
    const std::string place = percentile ? fmt::format("p{:g} ", *percentile) : "";
    add_row({title, "GPUs", "requests/s", place + "TTFT", place + "TPOT", "tokens/s", "per GPU"},
            "cost/M", "servers");
  }

  void add(const std::string& label, const ServingCandidate& candidate) {
    const auto& [plan, prediction, binding] = candidate;
    const LoadStats& stats = prediction.stats;
    const std::optional<double> place = plan.limits.percentile;
    add_row({label, with_separators(plan.devices()), rate_text(stats.requests_per_s),
             prediction.is_overloaded ? "grows" : format_seconds(stats.first_token.at(place)),
             stats.token.seconds.empty() ? "none" : format_seconds(stats.token.at(place)),
             format_count(stats.tokens_per_s), format_count(device_tokens_per_s(candidate))},
            price_ ? fmt::format("{:#.3g}", cost_of_million(candidate, *price_)) : "",
            describe_pool(plan.prefill ? *plan.prefill : plan.decode) +
                (plan.prefill ? " for prefill" : ""));
    if (plan.prefill)
      add_row(std::vector<std::string>(kFigures + 1), "",
              describe_pool(plan.decode) + " for decoding");
  }
  void add_line(std::string line) { table_.add_line(std::move(line)); }
  [[nodiscard]] std::string text() const { return table_.text(); }

 private:
  static constexpr std::size_t kFigures = 6;

  void add_row(std::vector<std::string> cells, std::string cost, std::string servers) {
    if (price_) cells.push_back(std::move(cost));
    cells.push_back(std::move(servers));
    table_.add(std::move(cells));
  }

  Table table_;
  std::optional<double> price_;
};

std::string question_text(const LoadOutcome& outcome) {
  const ServingPlan& plan = outcome.headline().plan;
  Load load = plan.load;
  if (outcome.seeks_rate) load.rate = 0;
  const char* aim = outcome.seeks_rate ? "highest rate of" : "least latency for";
  if (outcome.asks_fewest && !outcome.seeks_rate) aim = "fewest devices for";
  const std::string limits = latency_limits_text(plan.limits);
  return fmt::format("Seeking the {} {}{}\n", aim, arrivals_text(load),
                     limits.empty() ? "" : ", with " + limits);
}

std::string load_heading(const LoadOutcome& outcome, const PlanOptions& options) {
  const ServingPlan& plan = outcome.headline().plan;
  std::vector<std::string> defaults;
  if (!options.input_len && !plan.load.trace) defaults.emplace_back("--input-len");
  if (!options.output_len && !plan.load.trace) defaults.emplace_back("--output-len");
  std::string requests = requests_text(plan);
  if (!defaults.empty())
    requests.insert(requests.find('\n'), " (default " + join(defaults, " and ") + ")");
  return fmt::format("{} ({} × {})\n{}{}\n", deployment_title(plan), plan.cluster.devices,
                     plan.cluster.device.name, requests, question_text(outcome));
}

std::string unfit_text(const ServingCandidate& closest) {
  const auto& [plan, prediction, binding] = closest;
  const bool is_prefill = prediction.memory.holds(plan.load.longest_request());
  const ServerMemory& memory =
      is_prefill ? prediction.prefill_memory.value_or(prediction.memory) : prediction.memory;
  const std::string why = memory.cache_bytes <= 0
                              ? fmt::format("lacks {} on each device before it has any cache",
                                            format_bytes(-memory.cache_bytes))
                              : fmt::format("has a cache of {}, and the longest request has {}",
                                            counted(memory.cache_tokens, "token"),
                                            with_separators(plan.load.longest_request()));
  return fmt::format("Nothing fits. The roomiest deployment, {}, {}.\n\n{}",
                     describe_deployment(plan), why, engines_text(plan, prediction));
}

std::string missed_text(const LoadOutcome& outcome) {
  const ServingCandidate& closest = outcome.headline();
  if (!closest.prediction.fits) return unfit_text(closest);
  DeploymentTable table("", outcome);
  table.add("", closest);
  std::string lead = outcome.seeks_rate ? "Nothing keeps the limits, even at a low rate"
                                        : "Nothing keeps the limits under this load";
  if (closest.fullness() > kHighestLoad) lead = fullness_text(closest);
  if (closest.prediction.is_overloaded)
    lead = fmt::format(
        "Overloaded: the most that is answered is {} requests a second, so the queue grows "
        "without end",
        rate_text(closest.prediction.stats.requests_per_s));
  return fmt::format("{}. The closest is\n{}{}", lead, table.text(), binding_text(closest, false));
}

std::string load_remedies_text(const LoadOutcome& outcome) {
  if (outcome.remedies.empty())
    return "\nOnly less load, looser limits, a smaller model or other devices would do.\n";
  constexpr std::size_t kWidestChange = 20;
  DeploymentTable table("", outcome);
  for (const auto& [change, command, best] : outcome.remedies) {
    if (change.size() > kWidestChange) table.add_line(change);
    table.add(change.size() > kWidestChange ? "" : change, best);
  }
  return "\nWhat would do\n" + table.text();
}

std::string load_sweep_text(const LoadOutcome& outcome) {
  if (outcome.sweep.empty()) return "";
  DeploymentTable table("devices", outcome);
  for (const auto& [devices, best, obstacle] : outcome.sweep) {
    if (obstacle.empty() && best) {
      table.add(with_separators(devices), *best);
    } else {
      table.add_line(fmt::format("{:<7}  {}", with_separators(devices), obstacle));
    }
  }
  return "\nSweep: the same question on each count\n" + table.text();
}

std::string load_front_text(const LoadOutcome& outcome) {
  if (outcome.front.empty()) return "";
  Table table(">>>>><");
  table.add({"per user", "per GPU", "users", "TTFT", "GPUs", "servers"});
  for (const ServingCandidate& each : outcome.front)
    table.add({format_count(user_tokens_per_s(each.prediction)),
               format_count(device_tokens_per_s(each)), with_separators(each.plan.load.users),
               format_seconds(each.prediction.stats.first_token.mean_s),
               with_separators(each.plan.devices()), describe_deployment(each.plan)});
  return "\nTokens/s for a user against tokens/s for a GPU, in closed loops and without limits\n" +
         table.text();
}

std::string other_kinds_text(const LoadOutcome& outcome) {
  if (outcome.other_kinds.empty()) return "";
  DeploymentTable table("on", outcome);
  for (const ServingCandidate& each : outcome.other_kinds) table.add(each.plan.cluster.name, each);
  return "\nA deployment has one kind of GPU. Name another as --cluster to save its own\n" +
         table.text();
}

std::string remarks_text(const LoadOutcome& outcome) {
  const ServingCandidate& best = outcome.headline();
  const LoadStats& stats = best.prediction.stats;
  const LatencyLimits& limits = best.plan.limits;
  std::string text = binding_text(best, outcome.seeks_rate) + ways_text(outcome);
  if (outcome.seeks_rate && !limits.first_token_s && !limits.token_s)
    text += "Add --max-first-token and --max-token-time for a rate at which users wait less.\n";
  if (!outcome.seeks_rate && !limits.first_token_s &&
      stats.first_token.mean_s > stats.mean_latency_s / 2 && best.binding)
    text += "Requests spend most of their time in a queue; --max-first-token would limit that.\n";
  if (const int idle = outcome.devices - best.plan.devices(); idle > 0)
    text += fmt::format("It leaves {} of the {} devices idle.\n", with_separators(idle),
                        with_separators(outcome.devices));
  if (outcome.price)
    text += fmt::format("A million generated tokens cost {:#.3g}, at {:g} for a device and hour.\n",
                        cost_of_million(best, *outcome.price), *outcome.price);
  if (outcome.asks_fewest)
    text += fmt::format("Fewest devices that do: {}.\n", with_separators(best.plan.devices()));
  return text;
}

}  // namespace

std::string fullness_text(const ServingCandidate& candidate) {
  return fmt::format("The load is {:.1f}% of what can be answered, and a plan keeps {:.0f}% spare",
                     100 * candidate.fullness(), 100 * (1 - kHighestLoad));
}

std::string binding_text(const ServingCandidate& candidate, bool is_highest_rate) {
  if (!candidate.binding) return "";
  const auto& [plan, prediction, binding] = candidate;
  const bool is_near = candidate.keeps() && !is_highest_rate;
  const auto limit = [&](const char* name) {
    return is_near ? fmt::format("The nearest limit is that on {}, at {:.0f}% of it.\n", name,
                                 100 * candidate.strain())
                   : fmt::format("The limit on {} binds.\n", name);
  };
  const PoolStats& stats = prediction.stats.decode;
  const char* const waiting = stats.cache_wait_share + stats.sequence_wait_share > 0
                                  ? "further requests wait"
                                  : "at a higher rate requests would wait";
  switch (*candidate.binding) {
    case Binding::FirstToken: return limit("TTFT");
    case Binding::TokenTime: return limit("TPOT");
    case Binding::Cache:
      return fmt::format("The KV cache binds: it holds {}, and {} for room.\n",
                         counted(prediction.memory.cache_tokens, "token"), waiting);
    case Binding::Sequences:
      return fmt::format("The cap of {} binds: {} for a place.\n",
                         counted(plan.decode.limits.sequences, "sequence"), waiting);
    case Binding::Prefill: return "The throughput of the prefill pool binds.\n";
    case Binding::Throughput: break;
  }
  return "The GPUs' throughput binds.\n";
}

std::string ways_text(const LoadOutcome& outcome) {
  const ServingCandidate& best = outcome.headline();
  const char* const others = best.plan.prefill ? "Without separate pools" : "With separate pools";
  if (outcome.fewest_of_other_way > outcome.devices)
    return fmt::format("{}, it takes {}.\n", others,
                       counted(outcome.fewest_of_other_way.value_or(0), "device"));
  if (outcome.other_way)
    return fmt::format("{}, {}.\n", others,
                       outcome.other_way->prediction.is_overloaded
                           ? "the load is too high"
                           : shortfall_of(*outcome.other_way));
  const auto other = std::ranges::find_if(outcome.ranked, [&](const ServingCandidate& each) {
    return each.plan.prefill.has_value() != best.plan.prefill.has_value();
  });
  if (other == outcome.ranked.end()) return "";
  const LoadStats& own = best.prediction.stats;
  const LoadStats& theirs = other->prediction.stats;
  const double change = outcome.seeks_rate ? other->plan.load.rate / best.plan.load.rate
                                           : theirs.mean_latency_s / own.mean_latency_s;
  const char* const what = outcome.seeks_rate ? "rate" : "time of a request";
  if (std::abs(change - 1) < 0.01) return fmt::format("{}, the {} is the same.\n", others, what);
  return fmt::format("{}, the {} is {:.0f}% {}.\n", others, what, 100 * std::abs(change - 1),
                     change > 1 ? "higher" : "lower");
}

std::string load_text(const LoadOutcome& outcome, const PlanOptions& options) {
  const ServingCandidate& best = outcome.headline();
  std::string text = load_heading(outcome, options);
  if (!outcome.is_yes()) {
    text += missed_text(outcome);
    if (outcome.asks_fewest)
      text += fmt::format("Fewest devices: none found, up to {}.\n",
                          with_separators(outcome.most_devices));
    return text + load_sweep_text(outcome) + load_remedies_text(outcome);
  }
  DeploymentTable table("", outcome);
  for (int place = 0; place < length(outcome.ranked); ++place)
    table.add(place == 0 ? "best" : std::to_string(place + 1), outcome.ranked[place]);
  text += fmt::format("{}\n{}{}{}", table.text(), remarks_text(outcome), other_kinds_text(outcome),
                      load_sweep_text(outcome));
  if (!outcome.sweep.empty()) return text;
  return text +
         fmt::format(
             "\nThe best, at {}\n{}\n{}{}\nEstimated {} of {}, and simulated {}.\nFour in five "
             "measured deployments lay within such ranges.\n",
             arrivals_text(best.plan.load), latencies_text(best.plan, best.prediction),
             engines_text(best.plan, best.prediction), load_front_text(outcome),
             counted(outcome.estimated, "deployment"), counted(outcome.shapes, "server layout"),
             counted(outcome.simulated, "load"));
}

}  // namespace tp_plan
