#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>

#include "commands/common/metrics.hpp"
#include "commands/common/table.hpp"
#include "commands/plan/pools.hpp"
#include "commands/plan/text.hpp"
#include "core/arithmetic.hpp"
#include "core/units.hpp"
#include "cost/frameworks/target.hpp"
#include "io/plain_text.hpp"
#include "planner/confidence.hpp"

namespace tp_plan {
namespace {

struct Column {
  std::string title;
  char alignment;
  std::function<std::string(const Plan&, const Prediction&)> cell;
  bool is_shown = true;
};

/// Columns that would say nothing are not shown.
std::vector<Column> layout_columns(const std::vector<Candidate>& ranked) {
  const auto any_above = [&](int Layout::* degree, int neutral) {
    return std::ranges::any_of(
        ranked, [&](const Candidate& each) { return each.plan.layout.*degree > neutral; });
  };
  const auto degree = [&](const char* title, int Layout::* member, bool is_shown) {
    return Column{
        title, '>',
        [=](const Plan& plan, const Prediction&) { return std::to_string(plan.layout.*member); },
        is_shown};
  };
  const auto text = [](const char* title, char alignment, std::string (*cell)(const Plan&),
                       bool is_shown = true) {
    return Column{title, alignment, [=](const Plan& plan, const Prediction&) { return cell(plan); },
                  is_shown};
  };
  const bool pipelines = any_above(&Layout::pp, 1);
  const bool trains = !ranked[0].plan.workload.inference;
  const auto differs = [&](const auto& part) {
    return std::ranges::any_of(
        ranked, [&](const Candidate& each) { return part(each.plan) != part(ranked[0].plan); });
  };
  const auto where_used = [&](const char* title, std::string (*cell)(const Plan&)) {
    return Column{
        title, '<',
        [=](const Plan& plan, const Prediction&) { return cell(plan).empty() ? "-" : cell(plan); },
        std::ranges::any_of(ranked,
                            [=](const Candidate& each) { return !cell(each.plan).empty(); })};
  };
  const auto cluster = [](const Plan& plan) { return plan.cluster.name; };
  const auto program = [](const Plan& plan) { return plan.target->label(); };
  return {
      text("on", '<', cluster, differs(cluster)),
      text("program", '<', program, differs(program)),
      degree("dp", &Layout::dp, true),
      text("tp", '>',
           [](const Plan& plan) {
             return plan.layout.tp() == 1 ? "1"
                                          : fmt::format("{}", fmt::join(plan.layout.tp_axes, "×"));
           }),
      text(
          "cp", '<', [](const Plan& plan) { return context_text(plan.layout); },
          any_above(&Layout::cp, 1)),
      degree("ep", &Layout::ep, ranked[0].plan.graph.has_experts()),
      degree("expert-tp", &Layout::expert_tp, any_above(&Layout::expert_tp, 1)),
      degree("pp", &Layout::pp, pipelines),
      text(
          "schedule", '<',
          [](const Plan& plan) { return plan.layout.pp == 1 ? "-" : schedule_text(plan.layout); },
          pipelines && trains),
      text(
          "micro-batch", '>', [](const Plan& plan) { return std::to_string(plan.micro_batch()); },
          trains),
      text(
          "batch", '>', [](const Plan& plan) { return std::to_string(plan.workload.global_batch); },
          !trains),
      text(
          "sp", '<',
          [](const Plan& plan) -> std::string {
            if (plan.layout.tp() == 1) return "-";
            return plan.sequence_parallel() ? "on" : "off";
          },
          trains),
      text(
          "zero", '<',
          [](const Plan& plan) {
            return plan.layout.replicas() == 1 ? "-" : zero_text(plan.layout);
          },
          any_above(&Layout::zero, 0)),
      text(
          "recompute", '<',
          [](const Plan& plan) { return recompute_text(plan.graph, plan.layout); },
          std::ranges::any_of(ranked,
                              [](const Candidate& each) {
                                return each.plan.layout.recompute() != Recompute::None;
                              })),
      where_used("offload", [](const Plan& plan) { return offload_text(plan.workload); }),
      where_used("loss", [](const Plan& plan) {
        return std::string(plan.workload.chunked_loss ? "chunked" : "");
      })};
}

std::string teraflops(double flops) {
  return flops >= 1e14 ? fmt::format("{:.0f}", flops / 1e12) : fmt::format("{:.3g}", flops / 1e12);
}

Column memory_column() {
  return {"memory", '>', [](const Plan& plan, const Prediction& own) {
            return fmt::format("{}{} of {}", is_near_limit(plan, own) ? "! " : "",
                               format_bytes(own.fullest_stage().needed_bytes()),
                               format_bytes(own.capacity_bytes));
          }};
}

std::vector<Column> generation_columns() {
  const auto time = [](const char* title, double GenerationTimes::* member) {
    return Column{title, '>', [=](const Plan&, const Prediction& own) {
                    const double seconds = own.generation.value_or(GenerationTimes{}).*member;
                    return seconds > 0 ? format_seconds(seconds) : "-";
                  }};
  };
  const auto rate = [](const char* title, bool per_device) {
    return Column{title, '>', [=](const Plan& plan, const Prediction& own) {
                    return format_count(throughput(plan, own.step_time_s) /
                                        (per_device ? plan.cluster.devices : 1));
                  }};
  };
  return {time("first token", &GenerationTimes::first_token_s),
          time("token", &GenerationTimes::token_s),
          {"total", '>',
           [](const Plan&, const Prediction& own) { return format_seconds(own.step_time_s); }},
          rate("tokens/s", false),
          rate("per device", true),
          memory_column()};
}

std::vector<Column> metric_columns(const Candidate& best) {
  if (best.prediction.generation) return generation_columns();
  return {{"step", '>',
           [](const Plan&, const Prediction& own) { return format_seconds(own.step_time_s); }},
          {"", '>',
           [&](const Plan& plan, const Prediction& own) {
             return &plan == &best.plan
                        ? ""
                        : signed_percent((own.step_time_s / best.prediction.step_time_s) - 1);
           }},
          {best.plan.graph.uses_dim(kSeqDim) ? "tokens/s" : "samples/s", '>',
           [](const Plan& plan, const Prediction& own) {
             return format_count(throughput(plan, own.step_time_s));
           }},
          {"per device", '>',
           [](const Plan& plan, const Prediction& own) {
             return format_count(throughput(plan, own.step_time_s) / plan.cluster.devices);
           }},
          {"TFLOP/s", '>',
           [](const Plan& plan, const Prediction& own) {
             return teraflops(flops_per_device(plan, own.step_time_s));
           }},
          {"utilisation", '>',
           [](const Plan& plan, const Prediction& own) {
             return percent(utilisation(plan, own.step_time_s));
           }},
          memory_column()};
}

std::string table_of(const std::vector<Candidate>& ranked, const std::vector<Column>& columns,
                     bool has_places) {
  std::string alignment = "<";
  std::vector<std::vector<std::string>> rows = {{""}, {"best"}};
  while (rows.size() <= ranked.size()) rows.push_back({std::to_string(rows.size())});
  if (!has_places) std::ranges::fill(rows, std::vector<std::string>{""});
  for (const Column& column : columns) {
    if (!column.is_shown) continue;
    alignment += column.alignment;
    rows[0].push_back(column.title);
    for (int place = 0; place < length(ranked); ++place)
      rows[place + 1].push_back(column.cell(ranked[place].plan, ranked[place].prediction));
  }
  Table table(alignment);
  for (std::vector<std::string>& row : rows) table.add(std::move(row));
  return table.text();
}

std::string plans_text(const std::vector<Candidate>& ranked, bool has_places) {
  const std::vector<Column> layouts = layout_columns(ranked);
  const std::vector<Column> metrics = metric_columns(ranked[0]);
  std::vector<Column> all = layouts;
  all.insert(all.end(), metrics.begin(), metrics.end());
  const std::string whole = table_of(ranked, all, has_places);
  return whole.find('\n') <= kTextWidth
             ? whole
             : table_of(ranked, layouts, true) + "\n" + table_of(ranked, metrics, true);
}

/// Explains the ranking's columns and marks.
std::string legend_text(const std::vector<Candidate>& ranked) {
  const auto& [plan, prediction] = ranked[0];
  std::string text;
  if (!plan.workload.inference)
    text += fmt::format(
        "  TFLOP/s are of each device; utilisation is of its {}dense {} peak, {} TFLOP/s.\n",
        plan.cluster.groups.empty() ? "" : "mean ", name_of(plan.workload.precision()),
        teraflops(peak_flops(plan)));
  const std::int64_t headroom = headroom_bytes(plan, prediction, prediction.fullest_stage());
  if (headroom == 0) return text;
  const std::string kept =
      fmt::format("{} ({})", format_bytes(headroom),
                  prediction.headroom.is_stated() ? "--headroom"
                                                  : "what the need may be off by; see --headroom");
  if (is_near_limit(plan, prediction))
    return text +
           fmt::format(
               "  ! No plan keeps {} free.\n    The best is the roomiest one, and may not fit.\n",
               kept);
  text += fmt::format("  The best keeps at least {} free.\n", kept);
  const auto is_risky = [](const Candidate& each) {
    return is_near_limit(each.plan, each.prediction);
  };
  return text + (std::ranges::any_of(ranked, is_risky)
                     ? "  ! is faster, but near the memory limit, and may not fit.\n"
                     : "");
}

}  // namespace

std::string ranking_text(const std::vector<Candidate>& ranked) {
  return plans_text(ranked, true) + legend_text(ranked);
}

std::string pools_text(const PlanOutcome& outcome) {
  if (outcome.other_pools.empty()) return "";
  std::vector<Candidate> pools = outcome.other_pools;
  pools.insert(pools.begin(), outcome.headline());
  return fmt::format(
      "Each kind of GPU serves as a pool of its own: {} tokens/s in all. Send each its batch.\n{}\n"
      "The rest is about the pool on {}.\n",
      format_count(pool_totals(outcome).tokens_per_s), plans_text(pools, false),
      pools[0].plan.cluster.name);
}

std::string offers_text(const std::vector<TargetOffer>& offers, int devices) {
  if (offers.empty()) return "";
  std::string text = "\nThe best that other software can do, which --target plans in full\n";
  std::size_t width = 10;
  for (const TargetOffer& offer : offers) width = std::max(width, offer.target.size());
  for (const auto& [target, best, obstacle] : offers) {
    text += fmt::format("  {:<{}}  ", target, width);
    if (!best) {
      text += obstacle + "\n";
      continue;
    }
    const Plan& plan = best->plan;
    const auto& times = best->prediction.generation;
    text += times ? fmt::format("{:>8} a token, {:>7} tokens/s", format_seconds(times->token_s),
                                format_count(throughput(plan, best->prediction.step_time_s)))
                  : fmt::format("{:>8}", format_seconds(best->prediction.step_time_s));
    text += fmt::format("  {}{}{}\n", describe_layout(plan),
                        plan.cluster.devices < devices ? " on " + plan.cluster.name : "",
                        is_near_limit(plan, best->prediction) ? "; near the memory limit" : "");
  }
  return text;
}

std::string latency_front_text(const std::vector<Candidate>& front) {
  return front.empty() ? ""
                       : "\nLatency against throughput, at any batch\n" + plans_text(front, false);
}

}  // namespace tp_plan
