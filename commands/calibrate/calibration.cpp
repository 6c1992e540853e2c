#include "commands/calibrate/calibration.hpp"

#include <fmt/format.h>

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "calibration/benchmark_run.hpp"
#include "calibration/fit/log_timings.hpp"
#include "calibration/fit/misfit.hpp"
#include "calibration/fit/placement.hpp"
#include "calibration/fit/preset_fit.hpp"
#include "calibration/fit/preset_run_fit.hpp"
#include "calibration/fit/rate_fit.hpp"
#include "calibration/fit/stats_fit.hpp"
#include "calibration/fit/table_timings.hpp"
#include "calibration/readers/evidence.hpp"
#include "commands/calibrate/benchmark_plans.hpp"
#include "commands/calibrate/launch_evidence.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/plans.hpp"
#include "commands/common/timed_run.hpp"
#include "commands/compare/comparison.hpp"
#include "commands/compare/run_reader.hpp"
#include "core/arithmetic.hpp"
#include "core/host.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "cost/price.hpp"
#include "planner/search/scopes.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

constexpr int kBenchmarkSteps = 5;

std::vector<Evidence> read_evidence_files(const std::vector<Input>& inputs,
                                          const Reporter& reporter) {
  std::vector<Evidence> files;
  for (const Input& input : inputs) {
    const Evidence& file = files.emplace_back(read_evidence({input.name(), input.unpacked_text()}));
    if (file.runs) check_run_lines(file.path, *file.runs, reporter);
  }
  return files;
}

double model_error(const Cluster& cluster, const std::vector<Measurements>& runs,
                   const std::vector<Timing>& timings) {
  double off_s = 0;
  double total_s = 0;
  for (const Measurements& run : runs) {
    for (const auto& [signature, calls, seconds] : run.timings) {
      off_s +=
          static_cast<double>(calls) * std::abs(modelled_seconds(signature, cluster) - seconds);
      total_s += static_cast<double>(calls) * seconds;
    }
  }
  const std::vector<double> errors = log_errors(cluster, timings);
  for (std::size_t i = 0; i < timings.size(); ++i) {
    off_s += std::abs(std::expm1(errors[i])) * timings[i].seconds;
    total_s += timings[i].seconds;
  }
  return total_s == 0 ? 0 : off_s / total_s;
}

void check_ran_on(const Cluster& cluster, const std::string& path, const Measurements& run) {
  if (run.device_kind != cluster.device.kind) {
    throw InputError(fmt::format("{}: device_kind: measured on {}, which says nothing about {}",
                                 path, name_of(run.device_kind), cluster.device.name),
                     fmt::format("calibrate the cluster that it ran on, such as {}:{}",
                                 run.device_kind == DeviceKind::Cpu ? "cpu" : "h100", run.ranks()));
  }
  for (const SignatureTiming& timing : run.timings) {
    const Signature& signature = timing.signature;
    if (signature.communicates() ? !cluster.links.empty()
                                 : kernel_flops(signature) == 0 ||
                                       cluster.device.peak_flops[ordinal(signature.dtype)] > 0) {
      continue;
    }
    throw InputError(fmt::format("{}: timings: {} has no link or peak for {} in {}", path,
                                 cluster.name, signature.name(), name_of(signature.dtype)),
                     "calibrate the cluster that it ran on");
  }
}

void warn_of_other_threads(const Cluster& cluster, const std::string& path, const Measurements& run,
                           FitReport& report) {
  if (cluster.host_cores == 0 || run.host_cores == 0) return;
  const int measured = threads_per_rank(run.ranks(), run.host_cores);
  const int planned = threads_per_rank(cluster.devices, cluster.host_cores);
  if (measured == planned) return;
  report.warnings.push_back(fmt::format(
      "{}: threads a rank were {}, but on {} they are {}, so its times mislead; run a plan for {}",
      path, measured, cluster.name, planned, cluster.name));
}

Calibration calibrate_to_evidence(const Cluster& cluster, const std::vector<Evidence>& evidence,
                                  const Reporter& reporter, ProcessWorld& world) {
  Calibration result{.before = cluster, .after = cluster, .report = report_on(evidence)};
  FitReport& report = result.report;
  std::vector<Measurements> runs;
  for (const Evidence& file : evidence) {
    if (!file.stats) continue;
    check_ran_on(cluster, file.path, *file.stats);
    warn_of_other_threads(cluster, file.path, *file.stats, report);
    runs.push_back(*file.stats);
  }
  Cluster prior = cluster;
  if (evidence.empty()) {
    const ExecutionContext context = choose_context(std::nullopt, cluster.device, world);
    if (context.gpus == nullptr) share_cores(prior, world.cores());
    warn_of_other_gpu(cluster.device, context, reporter);
    runs = measure_in_turn(benchmark_plans(prior), kBenchmarkSteps, context, reporter);
  }
  reporter.progress("fitting");
  const std::vector<Timing> timings = place_evidence(evidence, prior, report);
  result.after = fitted_to_timings({with_room_for(timings, prior, report.warnings), timings});
  std::ranges::move(misfit_warnings(result.after, timings), std::back_inserter(report.warnings));
  if (!runs.empty()) result.after = calibrated(std::move(result.after), runs);
  FitErrors errors;
  errors.add(kAllSubjects, timings, prior, result.after);
  report.errors = errors.medians();
  result.runs = static_cast<int>(runs.size());
  result.model_error_before = model_error(prior, runs, timings);
  result.model_error_after = model_error(result.after, runs, timings);
  if (const std::vector<RunLine> whole_runs = all_runs(evidence); !whole_runs.empty()) {
    const RunFit& fit =
        report.whole_runs.emplace(fit_to_runs(result.after, whole_runs, read_run, reporter));
    report.warnings.insert(report.warnings.end(), fit.warnings.begin(), fit.warnings.end());
  }
  for (const std::string& warning : report.warnings) reporter.note(warning);
  describe_records(evidence, report.files);
  return result;
}

/// The GPUs that were on offer, of which the plan may use only a part.
Cluster hardware_of(const Plan& plan) {
  return on_same_hosts(plan.cluster, std::max(plan.cluster.devices, plan.offered_devices));
}

void record_fit(const RunFit& fit, const Reporter& reporter, Calibration& result) {
  result.report.whole_runs = fit;
  std::ranges::copy(fit.warnings, std::back_inserter(result.report.warnings));
  for (const std::string& warning : fit.warnings) reporter.note(warning);
}

/// A step or a trainer's log says nothing of a server under a load.
Plan load_launched_plan(const Input& file) {
  if (is_serving_plan(file.json()))
    throw InputError(file.name() + ": is a plan under a load, which a serving benchmark measures",
                     "give that benchmark's JSON; `tp-plan export` writes its command");
  return load_plan(file);
}

void fit_to_outcome(const std::string& path, Plan plan, const Observed& observed,
                    const Reporter& reporter, Calibration& result) {
  result.report.files.push_back(
      {path, kMeasuredRunsReader.format,
       fmt::format(
           "{}, which {}", describe_layout(plan),
           observed.time_s
               ? "took " + format_seconds(*observed.time_s) + ", and is predicted so from now on"
               : "ran out of memory; no plan as full is recommended from now on")});
  record_fit(fit_to_plan(result.after, std::move(plan), observed, reporter), reporter, result);
}

bool has_benchmark(const Evidence& file) { return !file.benchmarks.empty(); }

void refuse_benchmarks(const std::vector<Evidence>& evidence) {
  if (const auto file = std::ranges::find_if(evidence, has_benchmark); file != evidence.end())
    throw InputError(file->path + ": is a serving benchmark, which does not say what served it",
                     "put the plan of --task serve first: tp-plan calibrate PLAN FILE -o CLUSTER");
}

/// Any other files are fitted first, so that the benchmarks explain only what those do not.
Calibration calibrate_to_benchmarks(ServingPlan plan, const std::vector<Evidence>& evidence,
                                    const Reporter& reporter) {
  Calibration result{.before = plan.cluster, .after = plan.cluster, .report = report_on(evidence)};
  if (!std::ranges::all_of(evidence, has_benchmark)) {
    result = calibrate_to_evidence(plan.cluster, evidence, reporter, lone_process());
    plan = moved_to(std::move(plan), result.after);
  }
  std::vector<RunCase> runs;
  for (const Evidence& file : evidence) {
    for (const ServingBenchmark& each : file.benchmarks) runs.push_back(benchmark_run(plan, each));
  }
  record_fit(fit_to_served(result.after, std::move(runs), reporter), reporter, result);
  return result;
}

bool has_record(const Evidence& file) { return file.training.has_value(); }

bool has_only_record(const Evidence& file) {
  return file.training && !file.topology && file.nccl_tests.empty() && file.timings.empty();
}

}  // namespace

Calibration calibrate(const Cluster& cluster, const std::vector<Input>& files,
                      const Reporter& reporter, ProcessWorld& world) {
  check_uniform(cluster, "calibrate");
  std::vector<Evidence> evidence = read_evidence_files(files, reporter);
  refuse_benchmarks(evidence);
  turn_logs_into_runs(evidence, cluster);
  return calibrate_to_evidence(cluster, evidence, reporter, world);
}

Calibration calibrate_with_plan(const Input& plan_file, const std::vector<Input>& files,
                                const Reporter& reporter) {
  const JsonNode document = plan_file.json();
  std::optional<ServingPlan> served;
  if (is_serving_plan(document)) served = read_serving_plan(document);
  const Cluster cluster = served ? served->cluster : plan_file.cluster();
  check_uniform(cluster, "calibrate");
  std::vector<Evidence> evidence = read_evidence_files(files, reporter);
  if (served && std::ranges::any_of(evidence, has_benchmark))
    return calibrate_to_benchmarks(*std::move(served), evidence, reporter);
  refuse_benchmarks(evidence);
  if (std::ranges::none_of(evidence, has_record))
    return calibrate_to_evidence(cluster, evidence, reporter, lone_process());
  const Plan plan = load_launched_plan(plan_file);
  LaunchedRun run = joint_launch(plan, evidence);
  const Cluster hardware = hardware_of(plan);
  Calibration result{.before = hardware, .after = hardware, .report = report_on(evidence)};
  if (std::ranges::all_of(evidence, has_only_record)) {
    describe_records(evidence, result.report.files);
  } else {
    // The links and kernels are fitted first, so that the step explains only what they do not.
    result = calibrate_to_evidence(hardware, evidence, reporter, lone_process());
    run.plan = on_cluster(std::move(run.plan), result.after);
  }
  fit_to_outcome(plan_file.name(), std::move(run.plan), run.observed, reporter, result);
  return result;
}

Calibration calibrate_to_plan(const Input& file, const Observed& observed,
                              const Reporter& reporter) {
  const std::string& path = file.name();
  if (!file.is_in_memory() && !std::filesystem::exists(path))
    throw InputError(path + ": is no plan file, which --step-time and --out-of-memory are about",
                     "name the file that `tp-plan plan -o` wrote");
  Plan plan = load_launched_plan(file);
  check_uniform(plan.cluster, "calibrate");
  const Cluster hardware = hardware_of(plan);
  Calibration result{hardware, hardware};
  fit_to_outcome(path, std::move(plan), observed, reporter, result);
  return result;
}

PresetCalibration calibrate_presets(const std::vector<Input>& files,

                                    const Reporter& reporter) {
  const std::vector<Evidence> evidence = read_evidence_files(files, reporter);
  refuse_benchmarks(evidence);
  PresetCalibration result{.fit = nullptr, .report = report_on(evidence)};
  FitReport& report = result.report;
  if (const std::vector<RunLine> whole_runs = all_runs(evidence); !whole_runs.empty()) {
    const auto is_of_runs = [](const Evidence& file) { return file.runs.has_value(); };
    if (!std::ranges::all_of(evidence, is_of_runs))
      throw InputError("calibrate presets: whole runs and timings make two different files",
                       "fit the timings first, as `make presets` does");
    Json fit;
    Json without;
    report.whole_runs = fit_presets_to_runs(fit, without, whole_runs, read_run, reporter);
    result.without = std::make_shared<const Json>(std::move(without));
    result.fit = std::make_shared<const Json>(std::move(fit));
    return result;
  }
  for (const Evidence& file : evidence) {
    if (!file.stats && !file.topology && !file.training && file.nccl_tests.empty()) continue;
    throw InputError(file.path + ": describes one cluster, so it cannot fit the presets",
                     "name that cluster: tp-plan calibrate h100:8 FILE -o cluster.json");
  }
  const std::vector<Timing> timings = all_timings(evidence);
  if (timings.empty()) {
    throw InputError("calibrate presets: has no timings to fit",
                     "give tables of them, as docs/calibration.md describes");
  }
  reporter.progress("fitting");
  FitErrors errors;
  result.fit = std::make_shared<Json>(fit_presets(timings, errors, report.left_out));
  report.errors = errors.medians();
  if (report.errors.empty()) refuse_unused_timings("the presets", report.left_out);
  return result;
}

}  // namespace tp_plan
