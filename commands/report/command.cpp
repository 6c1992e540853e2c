#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "commands/common/basis_text.hpp"
#include "commands/common/candidate_json.hpp"
#include "commands/common/deployment_text.hpp"
#include "commands/common/plans.hpp"
#include "commands/common/workload_text.hpp"
#include "commands/plan/load/answer.hpp"
#include "commands/plan/load/json.hpp"
#include "commands/plan/replanning.hpp"
#include "commands/plan/request.hpp"
#include "commands/report/load_page.hpp"
#include "commands/report/page.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

class ReportCommand final : public Command {
 public:
  OptionTable options() override {
    return {plan_argument(plan_), stats_argument(stats_), required(output_option("The page"))};
  }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const Reporter& reporter = environment.reporter;
    const JsonNode document = plan_.json();
    if (is_serving_plan(document)) return report_on_load(read_serving_plan(document), environment);
    const Plan plan = read_plan(document);
    ReportSubject subject{plan, evaluate(plan).prediction, plan_title(plan),
                          workload_and_premises_text(plan)};
    subject.basis = basis_text(plan, subject.prediction);
    if (stats_)
      subject.comparison =
          compare(for_native(plan, reporter), read_measurements(stats_->json()), stats_->name());
    try {
      subject.rivals = find_rivals(
          make_request(with_inherited({.model = plan_}), {}, environment.world), reporter);
    } catch (const InputError& error) {
      // The plan may be older than a rule of its target that now refuses the workload.
      reporter.note("the report has no other candidates: " + problem_of(error));
    }
    Answer shown =
        answer(candidate_document({plan, subject.prediction}),
               fmt::format("A report on {}, {}\n", subject.title, describe_layout(plan)));
    shown.file = report_page(subject);
    return shown;
  }

 private:
  [[nodiscard]] Answer report_on_load(ServingPlan plan, const Environment& environment) const {
    if (stats_)
      throw InputError(stats_->name() + ": a report on a plan under a load shows no measurements",
                       "leave the file out, and give it to `tp-plan compare` with the plan");
    ServingCandidate subject{std::move(plan), {}};
    subject.prediction = predict_serving(subject.plan);
    std::optional<LoadOutcome> search;
    try {
      const PlanOptions options = with_inherited({.model = plan_});
      search =
          find_deployment(options, offered_cluster(options, environment), {.wants_front = true});
    } catch (const InputError& error) {
      environment.reporter.note("the report has no other candidates: " + problem_of(error));
    }
    Answer shown = answer(deployment_document(subject),
                          fmt::format("A report on {}, {}\n", deployment_title(subject.plan),
                                      describe_deployment(subject.plan)));
    shown.file = load_report_page(subject, search);
    return shown;
  }

  Input plan_;
  std::optional<Input> stats_;
};

}  // namespace

CommandInfo report_command() {
  return command_info<ReportCommand>(
      "report", "Write one HTML page about a plan",
      {"plan.json -o report.html", "plan.json stats.json -o report.html"});
}

}  // namespace tp_plan
