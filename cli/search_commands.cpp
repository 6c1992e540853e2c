#include "cli/search_commands.hpp"

#include <fmt/format.h>

#include "api/documents.hpp"
#include "api/launchable.hpp"
#include "api/local_cluster.hpp"
#include "api/replanning.hpp"
#include "api/site.hpp"
#include "cli/text.hpp"
#include "core/plain_text.hpp"
#include "core/target.hpp"
#include "exports/export_plan.hpp"

namespace tp_plan {
namespace {

constexpr int kTunedFinalists = 3;

/// Only a plan that fits is written.
Answer with_plan(const PlanOptions& options, const PlanOutcome& outcome, Json document,
                 std::string text) {
  Answer shown = answer(std::move(document), std::move(text), !outcome.shortfall);
  return outcome.shortfall ? shown
                           : with_file(shown, plan_file_json(outcome.headline().plan, options));
}

Answer show_plan(const PlanOptions& options, const PlanOutcome& outcome,
                 const std::vector<TargetOffer>& offers = {}) {
  return with_plan(options, outcome, plan_document(outcome), plan_text(outcome, options, offers));
}

/// May change the request, and says so.
PlanOutcome plan_to_launch(SearchRequest& request, const Reporter& reporter) {
  const std::optional<SearchRequest> fewer = on_round_count(request);
  if (fewer && !fastest_fit(request) && fastest_fit(*fewer)) {
    reporter.note(
        fmt::format("no layout of all {} devices keeps the limits, so this plan leaves {} idle",
                    request.cluster.devices, request.cluster.devices - fewer->cluster.devices));
    request = *fewer;
  }
  PlanOutcome outcome = find_plan(request, reporter);
  const auto narrowing =
      outcome.shortfall ? std::nullopt : narrowed_for_export(request, outcome.headline());
  if (!narrowing) return outcome;
  reporter.note(
      fmt::format("this search has {}, as the fastest plan ({}, {}) cannot be exported: {}. Pin "
                  "its layout to have it anyway",
                  shell_line(narrowing->flags), describe_layout(outcome.headline().plan),
                  format_seconds(outcome.headline().prediction.step_time_s), narrowing->obstacle));
  request = narrowing->request;
  return find_plan(request, reporter);
}

/// The command that comes next, or why there is none.
std::string next_step(const Plan& plan, const std::string& file, const Reporter& reporter) {
  const std::string target = plan.cluster.target ? plan.cluster.target->name : "";
  if (std::ranges::count(export_target_names(), target) == 0) return "";
  if (const auto obstacle = launch_obstacle(plan, target)) {
    reporter.note(fmt::format(
        "`export` will refuse this plan: {}{}", obstacle->what(),
        obstacle->fix().empty() ? "" : "; " + shell_line(obstacle->fix()) + " avoids that"));
    return "";
  }
  return "Next: " + shell_line({"tp-plan", "export", file});
}

}  // namespace

Answer plan_command(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const PlanOptions options = with_inherited(arguments.planning);
  const Questions& questions = arguments.questions;
  SearchRequest request = make_request(options, reporter, job);
  request.wants_front = true;
  if (questions.any()) {
    const Answers answers = answer_questions(
        std::move(request), questions, !options.global_batch && options.task != "infer", reporter);
    return with_plan(options, answers.outcome, answers_document(questions, answers),
                     answers_text(questions, answers, options));
  }
  const PlanOutcome outcome = plan_to_launch(request, reporter);
  if (outcome.shortfall) return show_plan(options, outcome);
  const bool shows_targets =
      arguments.shows_targets && !arguments.planning.target && !request.cluster.target &&
      request.cluster.device.kind == DeviceKind::Gpu && request.graph.document->contains("config");
  Answer shown = show_plan(
      options, outcome,
      shows_targets ? common_target_offers(request, reporter) : std::vector<TargetOffer>{});
  if (arguments.output)
    shown.afterword = next_step(outcome.headline().plan, *arguments.output, reporter);
  return shown;
}

Answer tune_command(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const PlanOptions options = with_inherited(arguments.planning);
  SearchRequest request = make_request(options, reporter, job);
  check_uniform(request.cluster, "tune");
  if (request.cluster.target)
    throw InputError("--target: tune runs its plans, which only native can",
                     "use `plan --target`, and `calibrate` with runs that you measured there");
  const Site site = choose_site(std::nullopt, request.cluster.device.kind, job);
  check_process_count(request.cluster.devices, job);
  warn_of_other_gpu(request.cluster.device, site, reporter);
  request.finalists = kTunedFinalists;
  PlanOutcome first = find_plan(request, reporter);
  if (first.shortfall) return show_plan(options, first);
  if (std::exchange(request.goal.searches_batch, false)) {  // only plans of one batch can race
    request.workload.global_batch = first.headline().plan.workload.global_batch;
    first = find_plan(request, reporter);
  }
  const Tuning tuning =
      tune(std::move(request), std::move(first.search.ranked), arguments.tuning, site, reporter);
  Answer shown = answer(tuning_document(tuning), tuning_text(tuning), tuning.keeps_limits);
  return tuning.keeps_limits ? with_file(shown, plan_file_json(tuning.best.plan, options)) : shown;
}

}  // namespace tp_plan
