#include "commands/plan/text.hpp"

#include <fmt/format.h>

#include "commands/common/basis_text.hpp"
#include "commands/common/prediction_text.hpp"
#include "commands/common/table.hpp"
#include "commands/common/workload_text.hpp"

namespace tp_plan {
namespace {

std::string remedies_text(const std::vector<Remedy>& remedies) {
  Table table("<>><");
  if (remedies[0].best.prediction.generation)
    table.add({"", "memory", "first token, later ones", ""});
  for (const auto& [change, command, best, cost] : remedies) {
    // A long change gets a line of its own, so that the layouts still fit theirs.
    constexpr std::size_t kWidestChange = 24;
    if (change.size() > kWidestChange) table.add_line(change);
    table.add(
        {change.size() > kWidestChange ? "" : change,
         format_bytes(best.prediction.fullest_stage().needed_bytes()),
         best.prediction.generation
             ? fmt::format("{}, {}", format_seconds(best.prediction.generation->first_token_s),
                           format_seconds(best.prediction.generation->token_s))
             : format_seconds(best.prediction.step_time_s) + " a step",
         describe_layout(best.plan)});
    if (!cost.empty()) table.add_line("  This " + cost + ".");
  }
  return table.text();
}

std::string shortfall_text(const PlanOutcome& outcome) {
  const auto& [plan, closest] = outcome.headline();
  std::string text =
      closest.fits
          ? "Nothing that fits keeps the limits. The closest is\n" +
                ranking_text({outcome.headline()})
          : fmt::format("Nothing fits. The smallest plan found needs {1}:\n  {0}\n{2}",
                        describe_layout(plan), overflow_text(closest), memory_text(plan, closest));
  text += failure_text(plan);
  if (!outcome.idle_reason.empty())
    text += fmt::format("It leaves {} of the {} GPUs idle: {}.\n",
                        with_separators(outcome.idle_devices()), with_separators(outcome.devices),
                        outcome.idle_reason);
  if (outcome.remedies.empty())
    return text + (closest.fits
                       ? "\nOnly looser limits, a smaller model or faster devices would do.\n"
                       : "\nOnly a smaller model, or more memory in all, would fit.\n");
  return text + (closest.fits ? "\nWhat would keep them\n" : "\nWhat would fit\n") +
         remedies_text(outcome.remedies);
}

std::string idle_text(const PlanOutcome& outcome) {
  if (outcome.idle_devices() == 0) return "";
  const std::string text = fmt::format("\nThe best leaves {} of the {} GPUs idle: {}.\n",
                                       with_separators(outcome.idle_devices()),
                                       with_separators(outcome.devices), outcome.idle_reason);
  return outcome.remedies.empty() ? text
                                  : text + "The nearest batches that use all of them\n" +
                                        remedies_text(outcome.remedies);
}

/// Such as "8 × H100 SXM + 8 × A100 SXM 80GB".
std::string devices_text(const Cluster& cluster) {
  if (cluster.groups.empty()) return fmt::format("{} × {}", cluster.devices, cluster.device.name);
  std::vector<std::string> groups;
  groups.reserve(cluster.groups.size());
  for (const NodeGroup& group : cluster.groups)
    groups.push_back(fmt::format("{} × {}", group.devices, group.device.name));
  return join(groups, " + ");
}

}  // namespace

std::string plan_summary_text(const PlanOutcome& outcome, const PlanOptions& options) {
  const Plan& plan = outcome.headline().plan;
  std::vector<std::string> defaults;
  const bool serves = plan.workload.inference.has_value();
  for (const auto& [flag, is_default] :
       {std::pair{"--global-batch", !serves && !options.global_batch},
        std::pair{"--seq-len", !serves && !options.seq_len && plan.graph.uses_dim(kSeqDim)},
        std::pair{"--input-len", serves && !options.input_len},
        std::pair{"--output-len", serves && !options.output_len}}) {
    if (is_default) defaults.emplace_back(flag);
  }
  std::string devices = devices_text(plan.cluster);
  for (const Candidate& pool : outcome.other_pools)
    devices += ", beside " + devices_text(pool.plan.cluster);
  const std::string text = fmt::format(
      "{}{} ({})\n{}{}\n{}\n", plan_title(plan),
      plan.target->rules.any_layout ? ", tp-plan's own backend" : "",
      devices + (outcome.other_pools.empty() && plan.cluster.devices < outcome.devices
                     ? fmt::format(", of {} GPUs", outcome.devices)
                     : ""),
      workload_text(plan), defaults.empty() ? "" : " (default " + join(defaults, " and ") + ")",
      premises_text(plan) + (serves ? goal_text(options) : ""));
  if (outcome.closest) return text + shortfall_text(outcome);
  return text + pools_text(outcome) + ranking_text(outcome.ranking()) + idle_text(outcome);
}

std::string plan_text(const PlanOutcome& outcome, const PlanOptions& options,
                      const std::vector<TargetOffer>& offers, bool lists_operators) {
  if (outcome.closest) return plan_summary_text(outcome, options);
  const Candidate& headline = outcome.headline();
  const Plan& plan = headline.plan;
  const SearchResult& search = outcome.search;
  const bool can_pin_operators = plan.target->rules.any_layout && plan.layout.tp() > 1;
  const char* const how = search.exact ? "exactly" : "under a cap, so a faster plan may exist";
  const std::string effort =
      plan.workload.inference
          ? fmt::format("\nEstimated {}, with strategies solved {}, and simulated {}.\n",
                        counted(search.layouts, "layout"), how, counted(search.simulated, "plan"))
          : fmt::format("\nOf {}, bounds left {} to solve {}, and {} to simulate.\n",
                        counted(search.layouts, "layout"), search.solved, how,
                        counted(search.simulated, "plan"));
  return plan_summary_text(outcome, options) + offers_text(offers, outcome.devices) +
         latency_front_text(search.front) + time_text(plan, headline.prediction) +
         memory_text(plan, headline.prediction) + capacity_text(outcome) +
         stages_text(plan, headline.prediction) +
         (lists_operators || can_pin_operators ? operators_text(plan) : "") + effort +
         basis_text(plan, headline.prediction);
}

}  // namespace tp_plan
