#include "exports/export_plan.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/target.hpp"
#include "cost/targets.hpp"
#include "exports/exporters.hpp"
#include "exports/retarget.hpp"
#include "planner/confidence.hpp"
#include "planner/lowering/lower.hpp"

namespace tp_plan {
namespace {

std::optional<Exporter> find_exporter(const std::string& name) {
  const std::vector<Exporter> all = exporters();
  const auto found = std::ranges::find(all, name, &Exporter::name);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

void check_task(const Workload& workload, const std::string& target) {
  if (!is_planning_target(target)) return;
  const std::vector<std::string> tasks = prior_target({.name = target}).rules.tasks;
  if (std::ranges::count(tasks, workload.inference ? "infer" : "train") > 0) return;
  throw Obstacle(workload.inference ? "the task is inference" : "the task is training");
}

/// The model, once the target is known to take the job.
ModelFacts checked_model(const Plan& plan, const Exporter& exporter) {
  check_task(plan.workload, std::string(exporter.name));
  ModelFacts model = model_facts(plan.graph);
  exporter.check_job(model, plan.workload);
  return model;
}

std::string prediction_line(const Prediction& prediction) {
  const auto& times = prediction.generation;
  return fmt::format(
      "Predicted: {}, and {} of {} on the fullest GPU.",
      times ? fmt::format("{} to the first tokens, {} for each later one",
                          format_seconds(times->first_token_s), format_seconds(times->token_s))
            : format_seconds(prediction.step_time_s) + " a step",
      format_bytes(prediction.fullest_stage().device_bytes),
      format_bytes(prediction.capacity_bytes));
}

void add_prediction(Export& job, const Reporter& reporter) {
  const Plan& plan = job.plan;
  const Prediction prediction = predict(lower(plan), plan.cluster);
  const StageMemory& stage = prediction.fullest_stage();
  if (!prediction.fits)
    throw Obstacle(fmt::format("this layout needs {} there, and a GPU has {}",
                               format_bytes(stage.device_bytes),
                               format_bytes(prediction.capacity_bytes)));
  if (is_near_limit(plan, prediction))
    reporter.note("this plan is near the memory limit, and may not fit");
  job.heading.push_back(prediction_line(prediction));
  job.reserved_share =
      static_cast<double>(stage.reserved_bytes) / static_cast<double>(prediction.capacity_bytes);
}

}  // namespace

std::vector<std::string> export_target_names() {
  std::vector<std::string> names;
  for (const Exporter& exporter : exporters()) names.emplace_back(exporter.name);
  return names;
}

bool is_planning_target(const std::string& name) {
  return std::ranges::count(target_names(), name) > 0;
}

std::optional<Obstacle> job_obstacle(const Graph& graph, const Workload& workload,
                                     const std::string& target) {
  const std::optional<Exporter> exporter = find_exporter(target);
  try {
    check_task(workload, target);
    if (exporter) exporter->check_job(model_facts(graph), workload);
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

std::optional<Obstacle> launch_obstacle(const Plan& plan, const std::string& target) {
  const std::optional<Exporter> exporter = find_exporter(target);
  if (!exporter) return std::nullopt;
  try {
    const ModelFacts model = checked_model(plan, *exporter);
    if (is_planning_target(target)) require_target_rules(plan);
    exporter->write({plan, model, {}, std::string(exporter->usual_file)});
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

Launch export_plan(const Plan& plan, const std::string& target,
                   const std::optional<std::string>& file, const Reporter& reporter) {
  const std::optional<Exporter> exporter = find_exporter(target);
  if (!exporter) fail_invariant("a target without an export");
  const ModelFacts model = checked_model(plan, *exporter);
  const bool has_rules = is_planning_target(target);
  const bool is_own = plan.cluster.target && plan.cluster.target->name == target;
  const Plan moved = has_rules && !is_own ? retargeted(plan, target) : plan;
  if (has_rules) require_target_rules(moved);
  Export job{moved,
             model,
             {fmt::format("{} on {} with {}: {}", plan.graph.name, plan.cluster.name, target,
                          describe_layout(moved))},
             file.value_or(std::string(exporter->usual_file))};
  const bool is_on_gpus = plan.cluster.device.kind == DeviceKind::Gpu;
  if (has_rules && is_on_gpus) add_prediction(job, reporter);
  Launch launch = exporter->write(job);
  if (has_rules && !is_on_gpus) {
    reporter.note(
        "this plan is for CPU ranks: each becomes a GPU, where its time and memory are unknown");
  } else if (has_rules && !is_own) {
    reporter.note(fmt::format(
        "this plan is for {}; {} can run its layout, but `plan --target {}` may find a faster one",
        target_title(plan.cluster), target, target));
  } else if (is_own && plan.cluster.target->title != target) {
    reporter.note(fmt::format("this plan is for {}, but the settings are those of today's {}",
                              plan.cluster.target->title, target));
  }
  return launch;
}

}  // namespace tp_plan
