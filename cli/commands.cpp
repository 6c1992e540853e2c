#include "cli/commands.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "api/calibration_document.hpp"
#include "api/documents.hpp"
#include "api/local_cluster.hpp"
#include "api/site.hpp"
#include "cli/text.hpp"
#include "core/files.hpp"
#include "cost/cluster_file.hpp"
#include "models/load_model.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "simulator/trace.hpp"

namespace tp_plan {
namespace {

constexpr int kMostReplayedRanks = 1024;
constexpr int kTunedFinalists = 3;

Answer answer(Json document, std::string text, bool is_yes = true) {
  return {is_yes, std::make_shared<const Json>(std::move(document)), std::move(text)};
}

Answer with_file(Answer answer, Json file) {
  answer.file = std::make_shared<const Json>(std::move(file));
  return answer;
}

/// Only `calibrate` may replace a file that it reads, its cluster, as that loses nothing.
void check_outputs(const Arguments& arguments) {
  const RunOptions& running = arguments.running;
  std::vector<std::string> inputs = arguments.stats_files;
  inputs.insert(inputs.end(),
                {arguments.plan_file, arguments.planning.model, running.tokens.value_or("")});
  if (arguments.command != Command::Calibrate) inputs.push_back(arguments.planning.cluster);
  if (arguments.output && running.dump &&
      std::filesystem::weakly_canonical(std::filesystem::absolute(*arguments.output)) ==
          std::filesystem::weakly_canonical(std::filesystem::absolute(*running.dump)))
    throw InputError(*arguments.output + ": is named by both -o and --dump", "name two files");
  for (const auto& output : {arguments.output, arguments.trace, running.dump}) {
    if (!output) continue;
    check_writable(*output);
    for (const std::string& input : inputs) {
      std::error_code ignored;
      if (!std::filesystem::equivalent(*output, input, ignored)) continue;
      throw InputError(*output + ": is also an input, which writing it would destroy",
                       "name another file");
    }
  }
}

Plan plan_to_predict(const Arguments& arguments, Plan plan, const Reporter& reporter, Job& job) {
  const std::string& cluster = arguments.planning.cluster;
  return cluster.empty() ? plan : on_cluster(std::move(plan), find_cluster(cluster, job, reporter));
}

Answer inspect(const Arguments& arguments) {
  const Graph graph = load_model(arguments.planning.model);
  return with_file(answer(model_document(graph), model_text(graph)), *graph.document);
}

Answer show_presets() {
  const Presets all = list_presets();
  return answer(presets_document(all), presets_text(all));
}

/// Only a plan that fits is written.
Answer with_plan(const PlanOutcome& outcome, Json document, std::string text) {
  Answer shown = answer(std::move(document), std::move(text), !outcome.shortfall);
  return outcome.shortfall ? shown : with_file(shown, plan_json(outcome.headline().plan));
}

Answer show_plan(const Arguments& arguments, const PlanOutcome& outcome) {
  return with_plan(outcome, plan_document(outcome), plan_text(outcome, arguments.planning));
}

Answer plan(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const PlanOptions& options = arguments.planning;
  const Questions& questions = arguments.questions;
  SearchRequest request = make_request(options, reporter, job);
  request.wants_front = true;
  if (!questions.any()) return show_plan(arguments, find_plan(request, reporter));
  const Answers answers = answer_questions(
      std::move(request), questions, !options.global_batch && options.task == "train", reporter);
  return with_plan(answers.outcome, answers_document(questions, answers),
                   answers_text(questions, answers, options));
}

Answer simulate(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const Plan plan = plan_to_predict(arguments, load_plan(arguments.plan_file), reporter, job);
  if (arguments.all_ranks && plan.cluster.devices > kMostReplayedRanks) {
    throw InputError(fmt::format("--all-ranks: replays at most {} ranks, and the plan has {}",
                                 kMostReplayedRanks, plan.cluster.devices),
                     "leave it out; ranks that do the same work are replayed once");
  }
  Slowdown slowdown{read_stragglers(arguments.stragglers, plan.cluster)};
  const Stragglers& stragglers = slowdown.stragglers;
  const Program program = lower(plan);
  const Simulation simulation = simulate(program, plan.cluster, arguments.all_ranks, stragglers);
  if (!stragglers.empty())
    slowdown.nominal_step_s =
        simulate(program, plan.cluster, arguments.all_ranks).prediction.step_time_s;
  std::string text = simulation_text(plan, simulation, slowdown);
  if (arguments.trace && !simulation.finding) {
    write_atomically(*arguments.trace,
                     perfetto_trace(program, plan.cluster, arguments.all_ranks, stragglers));
    text += fmt::format("\nWrote {}; open it at https://ui.perfetto.dev\n", *arguments.trace);
  }
  return answer(simulation_document(plan, simulation, slowdown), text,
                !simulation.finding && simulation.prediction.fits);
}

Answer verify(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const Plan plan = for_native(load_plan(arguments.plan_file), reporter);
  const RunOptions& options = arguments.running;
  const VerifiedPlan verified =
      verify_plan(plan, options.dtype.value_or(DType::Fp32),
                  choose_site(options.backend, DeviceKind::Cpu, job), reporter);
  return answer(verification_document(verified.verification), verification_text(plan, verified),
                verified.verification.passed());
}

Answer run(const Arguments& arguments, const Reporter& reporter, Job& job) {
  const Plan plan = for_native(load_plan(arguments.plan_file), reporter);
  const Measurements measurements = run_plan(plan, arguments.running, reporter, job);
  const Json document = measurements_json(measurements);
  return with_file(answer(document, run_text(plan, measurements, job.count())), document);
}

Answer compare_runs(const Arguments& arguments, const Reporter& reporter, Job& job) {
  std::optional<Cluster> own;
  if (const std::string& cluster = arguments.planning.cluster; !cluster.empty()) {
    own = find_cluster(cluster, job, reporter);
    check_uniform(*own, "compare");
  }
  const RunComparison comparison = compare_runs(arguments.plan_file, own, reporter);
  return answer(runs_document(comparison), runs_text(comparison), comparison.all.runs > 0);
}

Answer compare(const Arguments& arguments, const Reporter& reporter, Job& job) {
  if (arguments.stats_files.empty()) return compare_runs(arguments, reporter, job);
  const Plan plan = plan_to_predict(arguments, for_native(load_plan(arguments.plan_file), reporter),
                                    reporter, job);
  const std::string& stats = arguments.stats_files[0];
  const Comparison comparison = compare(plan, load_measurements(stats), stats);
  return answer(comparison_document(comparison), comparison_text(plan, comparison));
}

Answer calibrate(const Arguments& arguments, const Reporter& reporter, Job& job) {
  if (names_all_presets(arguments.planning.cluster)) {
    const PresetCalibration all = calibrate_presets(arguments.stats_files, reporter);
    return with_file(answer(calibration_document(all), calibration_text(all)), *all.fit);
  }
  const Calibration calibration = calibrate(find_cluster(arguments.planning.cluster, job, reporter),
                                            arguments.stats_files, reporter, job);
  return with_file(answer(calibration_document(calibration), calibration_text(calibration)),
                   cluster_json(calibration.after));
}

Answer tune(const Arguments& arguments, const Reporter& reporter, Job& job) {
  SearchRequest request = make_request(arguments.planning, reporter, job);
  check_uniform(request.cluster, "tune");
  if (request.cluster.target)
    throw InputError("--target: tune runs its plans, which only native can",
                     "use `plan --target`, and `calibrate` with runs that you measured there");
  const Site site = choose_site(std::nullopt, request.cluster.device.kind, job);
  check_process_count(request.cluster.devices, job);
  warn_of_other_gpu(request.cluster.device, site, reporter);
  request.finalists = kTunedFinalists;
  PlanOutcome first = find_plan(request, reporter);
  if (first.shortfall) return show_plan(arguments, first);
  if (std::exchange(request.goal.searches_batch, false)) {  // only plans of one batch can race
    request.workload.global_batch = first.headline().plan.workload.global_batch;
    first = find_plan(request, reporter);
  }
  const Tuning tuning =
      tune(std::move(request), std::move(first.search.ranked), arguments.tuning, site, reporter);
  Answer shown = answer(tuning_document(tuning), tuning_text(tuning), tuning.keeps_limits);
  return tuning.keeps_limits ? with_file(shown, plan_json(tuning.best.plan)) : shown;
}

Answer dispatch(const Arguments& arguments, const Reporter& reporter, Job& job) {
  switch (arguments.command) {
    case Command::Inspect: return inspect(arguments);
    case Command::Plan: return plan(arguments, reporter, job);
    case Command::Simulate: return simulate(arguments, reporter, job);
    case Command::Verify: return verify(arguments, reporter, job);
    case Command::Run: return run(arguments, reporter, job);
    case Command::Compare: return compare(arguments, reporter, job);
    case Command::Calibrate: return calibrate(arguments, reporter, job);
    case Command::Tune: return tune(arguments, reporter, job);
    case Command::Presets: return show_presets();
  }
  fail_invariant("a command without an action");
}

}  // namespace

bool uses_ranks(const Arguments& arguments) {
  const Command command = arguments.command;
  return command == Command::Verify || command == Command::Run || command == Command::Tune ||
         (command == Command::Calibrate && arguments.stats_files.empty()) ||
         is_local(arguments.planning.cluster);
}

Answer execute(Arguments arguments, const Reporter& reporter, Job& job) {
  // Only the first process writes files.
  if (job.index() == 0) {
    check_outputs(arguments);
  } else {
    arguments.output = arguments.trace = std::nullopt;
  }
  Answer given = dispatch(arguments, reporter, job);
  if (arguments.output && given.file) {
    save_json(*arguments.output, *given.file);
    given.text += fmt::format("\nWrote {}\n", *arguments.output);
  }
  return given;
}

}  // namespace tp_plan
