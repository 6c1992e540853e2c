#include "commands/plan/next_command.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "commands/common/execution_context.hpp"
#include "commands/common/metrics.hpp"
#include "commands/plan/command_line.hpp"
#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"
#include "planner/confidence.hpp"

namespace tp_plan {
namespace {

bool has_export(const Plan& plan) {
  return !plan.target->traits.own_backend &&
         std::ranges::count(export_target_names(), plan.target->name) > 0;
}

/// The natural next step for a plan that has been saved: export, report, run or verify it.
std::string command_for(const Plan& plan, const std::string& file) {
  if (has_export(plan)) return shell_line({"tp-plan", "export", file});
  if (!plan.target->traits.own_backend)
    return shell_line({"tp-plan", "report", file, "-o", "report.html"});
  const bool runs_here = plan.cluster.device.kind == DeviceKind::Cpu && !run_refusal(plan, false);
  return shell_line({"tp-plan", runs_here ? "run" : "verify", file});
}

/// The best offer among the frameworks that have an export. Null if there is none.
const TargetOffer* best_offer(const std::vector<TargetOffer>& offers, const PlanOptions& options) {
  const auto merit = [&](const TargetOffer& offer) {
    const auto& [plan, prediction] = *offer.best;
    const bool seeks_latency =
        plan.workload.inference && serving_goal(options).objective == Objective::Latency;
    return std::pair(
        !is_near_limit(plan, prediction),
        seeks_latency ? -prediction.step_time_s : throughput(plan, prediction.step_time_s));
  };
  const TargetOffer* best = nullptr;
  for (const TargetOffer& offer : offers) {
    if (offer.best && has_export(offer.best->plan) &&
        (best == nullptr || merit(offer) > merit(*best)))
      best = &offer;
  }
  return best;
}

/// The same step, repeated for the file of each pool if the plans can be exported.
std::string commands_for(const Plan& plan, const std::string& file, int other_pools) {
  std::vector<std::string> commands = {command_for(plan, file)};
  for (int pool = 0; has_export(plan) && pool < other_pools; ++pool)
    commands.push_back(command_for(plan, pool_file(file, pool + 2)));
  return join(commands, " && ");
}

}  // namespace

std::string pool_file(const std::string& first, int number) {
  std::filesystem::path path = first;
  return path.replace_filename(
      fmt::format("{}.pool{}{}", path.stem().string(), number, path.extension().string()));
}

std::string next_command(PlanOptions options, const PlanOutcome& outcome,
                         const std::vector<TargetOffer>& offers,
                         const std::optional<std::string>& output,
                         const std::vector<std::string>& further_words) {
  if (outcome.closest) return outcome.remedies.empty() ? "" : outcome.remedies[0].command;
  if (output && is_standard_output(*output)) return "";
  const bool can_repeat = options.model.name() != "-" && options.cluster.name() != "-";
  const TargetOffer* offer = can_repeat ? best_offer(offers, options) : nullptr;
  if (offer != nullptr && offer->target == outcome.headline().plan.target->name) offer = nullptr;
  const Plan& plan = offer != nullptr ? offer->best->plan : outcome.headline().plan;
  const int other_pools = offer != nullptr ? 0 : length(outcome.other_pools);
  if (offer == nullptr && output) return commands_for(plan, *output, other_pools);
  if (!can_repeat) return "";
  std::string file = options.model.name() == "plan.json" ? "new-plan.json" : "plan.json";
  if (offer != nullptr) {
    options.target = offer->target;
    file = fmt::format("{}-{}", offer->target, file);
  }
  std::vector<std::string> words = plan_command_line(options);
  words.insert(words.end(), further_words.begin(), further_words.end());
  return fmt::format("{} -o {} && {}", shell_line(words), file,
                     commands_for(plan, file, other_pools));
}

}  // namespace tp_plan
