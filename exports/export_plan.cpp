#include "exports/export_plan.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cost/frameworks/target.hpp"
#include "cost/frameworks/targets.hpp"
#include "exports/exporters.hpp"
#include "exports/retarget.hpp"
#include "planner/confidence.hpp"
#include "planner/search/search.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

std::optional<Exporter> find_exporter(const std::string& name) {
  const std::vector<Exporter> all = exporters();
  const auto found = std::ranges::find(all, name, &Exporter::name);
  return found == all.end() ? std::nullopt : std::optional(*found);
}

ModelFacts facts_for(const Graph& graph, const Exporter& exporter) {
  return exporter.adopt != nullptr ? ModelFacts{} : model_facts(graph);
}

void check_task(const Workload& workload, const std::string& target) {
  if (!is_planning_target(target)) return;
  const std::vector<std::string> tasks = prior_target({.name = target}).rules.tasks;
  if (std::ranges::count(tasks, workload.inference ? "infer" : "train") > 0) return;
  throw Obstacle(workload.inference ? "the task is inference" : "the task is training");
}

/// Today's generation of the target called `name`. That may be `own` itself.
SharedTarget current_target(const SharedTarget& own, const std::string& name,
                            const Cluster& cluster) {
  const bool is_it = own->name == name && own->is_current;
  return is_it || !is_planning_target(name) ? own : fitted_target({.name = name}, cluster);
}

/// The programs of the target that can take the workload. If none can, it throws the obstacle of
/// the last program, which supports the most models, unless only an earlier program's obstacle has
/// a remedy. Shardings are alternatives of equal standing, so each gives its own reason.
std::vector<SharedTarget> able_programs(const Graph& graph, const ModelFacts& model,
                                        const Workload& workload, const Cluster& cluster,
                                        const SharedTarget& target, const Exporter& exporter) {
  if (!is_planning_target(std::string(exporter.name)) || target->programs.empty()) {
    exporter.check_workload({graph, model, workload, cluster, target});
    return {target};
  }
  std::vector<SharedTarget> able;
  std::optional<Obstacle> last;
  std::vector<std::string> reasons;
  bool are_alike = true;
  std::string aside;
  Software software = software_of(target);
  for (const std::string& program : target->programs) {
    software.program = program;
    SharedTarget own = fitted_target(software, cluster);
    try {
      exporter.check_workload({graph, model, workload, cluster, own});
      able.push_back(std::move(own));
    } catch (const Obstacle& obstacle) {
      reasons.push_back(fmt::format("with {}, {}", program, obstacle.what()));
      are_alike = are_alike && (!last || std::string_view(last->what()) == obstacle.what());
      if (!last || last->fix().empty() || !obstacle.fix().empty()) last = obstacle;
      aside += fmt::format(", and {} cannot take this job: {}", program, obstacle.what());
    }
  }
  if (able.empty() && !are_alike && !target->setting("sharding").empty())
    throw Obstacle(join(reasons, "; "), last->fix());
  if (able.empty()) throw Obstacle(*last);
  for (SharedTarget& own : able) {
    Target explained = *own;
    explained.aside = fmt::format(" with {}{}", explained.program, aside);
    own = SharedTarget(std::move(explained));
  }
  return able;
}

/// The plan under the program that will run it.
Plan as_launched(const Plan& plan, const ModelFacts& model, const Exporter& exporter) {
  const std::string name(exporter.name);
  check_task(plan.workload, name);
  const SharedTarget current = current_target(plan.target, name, plan.cluster);
  const std::vector<SharedTarget> able =
      able_programs(plan.graph, model, plan.workload, plan.cluster, current, exporter);
  if (!is_planning_target(name)) return plan;
  if (exporter.adopt != nullptr) return exporter.adopt(plan, current);
  const std::string wanted =
      program_for_layout(current, plan.cluster, plan.layout.pp > 1 || plan.sequence_parallel())
          ->program;
  // Another target's plan names no sharding, so its layout decides.
  const bool is_open = plan.target->name != name && !current->setting("sharding").empty();
  const auto found = std::ranges::find_if(able, [&](const SharedTarget& each) {
    if (!is_open) return each->program == wanted;
    Plan moved = plan;
    moved.target = each;
    return target_refusal(moved).empty();
  });
  const SharedTarget& target = found == able.end() ? able.front() : *found;
  if (target->label() != plan.target->label()) return retargeted(plan, target);
  Plan own = plan;
  own.target = target;
  own = with_layout(std::move(own), plan.cluster, plan.workload, plan.layout);
  require_target_rules(own);
  return own;
}

std::string prediction_line(const Prediction& prediction) {
  const auto& times = prediction.generation;
  return fmt::format(
      "Predicted: {}, and {} of {} on the fullest GPU.",
      times ? fmt::format("{} to the first tokens, {} for each later one",
                          format_seconds(times->first_token_s), format_seconds(times->token_s))
            : format_seconds(prediction.step_time_s) + " a step",
      format_bytes(prediction.fullest_stage().needed_bytes()),
      format_bytes(prediction.capacity_bytes));
}

void add_prediction(Export& request, const Reporter& reporter) {
  const Plan& plan = request.plan;
  const Prediction prediction = evaluate(plan).prediction;
  const StageMemory& stage = prediction.fullest_stage();
  if (!prediction.fits)
    throw Obstacle(fmt::format("this layout needs {} there, and a GPU has {}",
                               format_bytes(stage.needed_bytes()),
                               format_bytes(prediction.capacity_bytes)));
  if (is_near_limit(plan, prediction))
    reporter.note("this plan is near the memory limit, and may not fit");
  request.heading.push_back(prediction_line(prediction));
  request.prediction = prediction;
}

}  // namespace

std::vector<std::string> export_target_names() {
  std::vector<std::string> names;
  for (const Exporter& exporter : exporters()) names.emplace_back(exporter.name);
  return names;
}

std::string usual_export_file(const std::string& target) {
  return std::string(find_exporter(target).value().usual_file);
}

bool is_planning_target(const std::string& name) {
  return std::ranges::count(target_names(), name) > 0;
}

std::optional<Obstacle> workload_obstacle(const Graph& graph, const Workload& workload,
                                          const Cluster& cluster, const SharedTarget& target,
                                          bool has_load) {
  try {
    check_task(workload, target->name);
    if (target->name == "trtllm" && !has_load) return std::nullopt;
    if (const auto exporter = find_exporter(target->name))
      able_programs(graph, facts_for(graph, *exporter), workload, cluster,
                    current_target(target, target->name, cluster), *exporter);
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

std::optional<Obstacle> workload_obstacle(const Graph& graph, const Workload& workload,
                                          const std::string& target) {
  if (is_planning_target(target))
    return workload_obstacle(graph, workload, {}, fitted_target({.name = target}));
  try {
    if (const auto exporter = find_exporter(target))
      exporter->check_workload({graph, model_facts(graph), workload, {}, SharedTarget()});
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

std::vector<SharedTarget> programs_for(const Graph& graph, const Workload& workload,
                                       const Cluster& cluster, const SharedTarget& target) {
  if (target->programs.empty()) return {target};
  return able_programs(graph, model_facts(graph), workload, cluster, target,
                       find_exporter(target->name).value());
}

std::optional<Obstacle> launch_obstacle(const Plan& plan, const std::string& target) {
  const std::optional<Exporter> exporter = find_exporter(target);
  if (!exporter) return std::nullopt;
  try {
    const ModelFacts model = facts_for(plan.graph, *exporter);
    const Plan launched = as_launched(plan, model, *exporter);
    exporter->write({launched, model, {}, std::string(exporter->usual_file)});
  } catch (const Obstacle& obstacle) {
    return obstacle;
  }
  return std::nullopt;
}

Plan launched_plan(const Plan& plan, const std::string& target) {
  const Exporter exporter = find_exporter(target).value();
  return as_launched(plan, facts_for(plan.graph, exporter), exporter);
}

Launch export_plan(const Plan& plan, const std::string& target,
                   const std::optional<std::string>& file, const Reporter& reporter) {
  const std::optional<Exporter> exporter = find_exporter(target);
  if (!exporter) fail_invariant("a target without an export");
  check_task(plan.workload, target);
  const ModelFacts model = facts_for(plan.graph, *exporter);
  const bool has_rules = is_planning_target(target);
  const Plan moved = as_launched(plan, model, *exporter);
  Export request{moved,
                 model,
                 {fmt::format("{} on {} with {}: {}", plan.graph.name, plan.cluster.name,
                              has_rules ? moved.target->label() : target, describe_layout(moved))},
                 file.value_or(std::string(exporter->usual_file))};
  const bool is_on_gpus = plan.cluster.device.kind == DeviceKind::Gpu;
  if (has_rules && is_on_gpus) add_prediction(request, reporter);
  Launch launch = exporter->write(request);
  if (exporter->adopt != nullptr) {
    if (plan.target->name != target)
      reporter.note(
          fmt::format("this plan is for {}, so its operators have been split anew, as PyTorch can: "
                      "{}. A search "
                      "with --target {} may find a faster layout",
                      plan.target->label(), describe_layout(moved), target));
  } else if (has_rules && !is_on_gpus) {
    reporter.note(
        "this plan is for CPU ranks: each becomes a GPU, where its time and memory are unknown");
  } else if (has_rules && moved.target->label() != plan.target->label()) {
    reporter.note(
        fmt::format("this plan is for {}; today's {} can run its layout, but `plan --target {}` "
                    "may find a faster one",
                    plan.target->label(), moved.target->label(), target));
  }
  return launch;
}

}  // namespace tp_plan
