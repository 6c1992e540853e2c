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

ExitStatus answer(bool yes) { return yes ? ExitStatus::Done : ExitStatus::No; }

/// Writes the file that -o names, if any, and returns a closing line that says so.
std::string save(const Arguments& arguments, const Json& document) {
  if (!arguments.output) return "";
  save_json(*arguments.output, document);
  return fmt::format("\nWrote {}\n", *arguments.output);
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

Plan plan_to_predict(const Arguments& arguments, Plan plan, Console& console, Job& job) {
  const std::string& cluster = arguments.planning.cluster;
  return cluster.empty()
             ? plan
             : on_cluster(std::move(plan), find_cluster(cluster, job, console.reporter()));
}

ExitStatus inspect(const Arguments& arguments, Console& console) {
  const Graph graph = load_model(arguments.planning.model);
  console.result(model_document(graph), model_text(graph) + save(arguments, *graph.document));
  return ExitStatus::Done;
}

ExitStatus presets(Console& console) {
  const Presets all = list_presets();
  console.result(presets_document(all), presets_text(all));
  return ExitStatus::Done;
}

/// Only a plan that fits is written.
ExitStatus show_plan(const Arguments& arguments, const PlanOutcome& outcome, const Json& document,
                     const std::string& text, Console& console) {
  const std::string saved =
      outcome.shortfall ? "" : save(arguments, plan_json(outcome.headline().plan));
  console.result(document, text + saved);
  return answer(!outcome.shortfall);
}

ExitStatus show_plan(const Arguments& arguments, const PlanOutcome& outcome, Console& console) {
  return show_plan(arguments, outcome, plan_document(outcome),
                   plan_text(outcome, arguments.planning), console);
}

ExitStatus plan(const Arguments& arguments, Console& console, Job& job) {
  const Reporter reporter = console.reporter();
  const PlanOptions& options = arguments.planning;
  const Questions& questions = arguments.questions;
  SearchRequest request = make_request(options, reporter, job);
  request.wants_front = true;
  if (!questions.any()) return show_plan(arguments, find_plan(request, reporter), console);
  const Answers answers = answer_questions(
      std::move(request), questions, !options.global_batch && options.task == "train", reporter);
  return show_plan(arguments, answers.outcome, answers_document(questions, answers),
                   answers_text(questions, answers, options), console);
}

ExitStatus simulate(const Arguments& arguments, Console& console, Job& job) {
  const Plan plan = plan_to_predict(arguments, load_plan(arguments.plan_file), console, job);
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
  console.result(simulation_document(plan, simulation, slowdown), text);
  return answer(!simulation.finding && simulation.prediction.fits);
}

ExitStatus verify(const Arguments& arguments, Console& console, Job& job) {
  const Plan plan = for_native(load_plan(arguments.plan_file), console.reporter());
  const RunOptions& options = arguments.running;
  const VerifiedPlan verified =
      verify_plan(plan, options.dtype.value_or(DType::Fp32),
                  choose_site(options.backend, DeviceKind::Cpu, job), console.reporter());
  console.result(verification_document(verified.verification), verification_text(plan, verified));
  return answer(verified.verification.passed());
}

ExitStatus run(const Arguments& arguments, Console& console, Job& job) {
  const Plan plan = for_native(load_plan(arguments.plan_file), console.reporter());
  const Measurements measurements = run_plan(plan, arguments.running, console.reporter(), job);
  const Json document = measurements_json(measurements);
  console.result(document, run_text(plan, measurements, job.count()) + save(arguments, document));
  return ExitStatus::Done;
}

ExitStatus compare_runs(const Arguments& arguments, Console& console, Job& job) {
  std::optional<Cluster> own;
  if (const std::string& cluster = arguments.planning.cluster; !cluster.empty()) {
    own = find_cluster(cluster, job, console.reporter());
    check_uniform(*own, "compare");
  }
  const RunComparison comparison = compare_runs(arguments.plan_file, own, console.reporter());
  console.result(runs_document(comparison), runs_text(comparison));
  return answer(comparison.all.runs > 0);
}

ExitStatus compare(const Arguments& arguments, Console& console, Job& job) {
  if (arguments.stats_files.empty()) return compare_runs(arguments, console, job);
  const Plan plan = plan_to_predict(
      arguments, for_native(load_plan(arguments.plan_file), console.reporter()), console, job);
  const std::string& stats = arguments.stats_files[0];
  const Comparison comparison = compare(plan, load_measurements(stats), stats);
  console.result(comparison_document(comparison), comparison_text(plan, comparison));
  return ExitStatus::Done;
}

ExitStatus calibrate(const Arguments& arguments, Console& console, Job& job) {
  if (names_all_presets(arguments.planning.cluster)) {
    const PresetCalibration all = calibrate_presets(arguments.stats_files, console.reporter());
    console.result(calibration_document(all), calibration_text(all) + save(arguments, *all.fit));
    return ExitStatus::Done;
  }
  const Calibration calibration =
      calibrate(find_cluster(arguments.planning.cluster, job, console.reporter()),
                arguments.stats_files, console.reporter(), job);
  console.result(calibration_document(calibration),
                 calibration_text(calibration) + save(arguments, cluster_json(calibration.after)));
  return ExitStatus::Done;
}

ExitStatus tune(const Arguments& arguments, Console& console, Job& job) {
  const Reporter reporter = console.reporter();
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
  if (first.shortfall) return show_plan(arguments, first, console);
  if (std::exchange(request.goal.searches_batch, false)) {  // only plans of one batch can race
    request.workload.global_batch = first.headline().plan.workload.global_batch;
    first = find_plan(request, reporter);
  }
  const Tuning tuning =
      tune(std::move(request), std::move(first.search.ranked), arguments.tuning, site, reporter);
  console.result(tuning_document(tuning),
                 tuning_text(tuning) +
                     (tuning.keeps_limits ? save(arguments, plan_json(tuning.best.plan)) : ""));
  return answer(tuning.keeps_limits);
}

}  // namespace

bool uses_ranks(const Arguments& arguments) {
  const Command command = arguments.command;
  return command == Command::Verify || command == Command::Run || command == Command::Tune ||
         (command == Command::Calibrate && arguments.stats_files.empty()) ||
         is_local(arguments.planning.cluster);
}

ExitStatus execute(Arguments arguments, Console& console, Job& job) {
  // Only the first process writes files.
  if (job.index() == 0) {
    check_outputs(arguments);
  } else {
    arguments.output = arguments.trace = std::nullopt;
  }
  switch (arguments.command) {
    case Command::Inspect: return inspect(arguments, console);
    case Command::Plan: return plan(arguments, console, job);
    case Command::Simulate: return simulate(arguments, console, job);
    case Command::Verify: return verify(arguments, console, job);
    case Command::Run: return run(arguments, console, job);
    case Command::Compare: return compare(arguments, console, job);
    case Command::Calibrate: return calibrate(arguments, console, job);
    case Command::Tune: return tune(arguments, console, job);
    case Command::Presets: return presets(console);
  }
  fail_invariant("a command without an action");
}

}  // namespace tp_plan
