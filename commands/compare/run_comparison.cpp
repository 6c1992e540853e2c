#include "commands/compare/run_comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "calibration/readers/megatron_run.hpp"
#include "calibration/readers/serving_benchmark.hpp"
#include "calibration/served_run.hpp"
#include "commands/common/candidate_json.hpp"
#include "commands/compare/launched_run.hpp"
#include "commands/compare/run_reader.hpp"
#include "commands/plan/load/json.hpp"
#include "core/arithmetic.hpp"
#include "core/parallel.hpp"

namespace tp_plan {
namespace {

void compare_served(const ServingPlan& plan, ComparedRun& compared) {
  const ServedRun run(plan);
  const ServingCandidate candidate{plan, run.predict()};
  Json document = deployment_document(candidate);
  document["prediction"]["fits"] = run.fits();
  compared.document = std::make_shared<const Json>(std::move(document));
  compared.has_load = true;
  compared.predicted = served_figures(candidate.prediction);
  compared.predicted.fitted = run.fits();
}

ComparedRun compare_run(const RunLine& line, const std::optional<Cluster>& own) {
  ComparedRun compared{line.id, line.source};
  try {
    const RunCase run = read_run(line, own);
    compared.notes = run.request.graph.notes;
    compared.target = run.software.name;
    compared.observed = run.observed;
    if (run.served) {
      compare_served(*run.served, compared);
      return compared;
    }
    const Candidate candidate = plan_of(line, run);
    const Prediction& prediction = candidate.prediction;
    compared.layout_text = describe_layout(candidate.plan);
    compared.document = std::make_shared<const Json>(candidate_document(candidate));
    compared.predicted = {prediction.fits, prediction.step_time_s, {}, run.observed.memory};
    if (prediction.generation)
      compared.predicted.first_token_s = prediction.generation->first_token_s;
    if (auto& memory = compared.predicted.memory)
      memory->bytes = memory->predicted_bytes(prediction.stages);
  } catch (const std::runtime_error& error) {
    compared.error = error.what();
  } catch (const std::logic_error& error) {
    compared.error = error.what();
  }
  return compared;
}

void add_to(RunGroup& group, const ComparedRun& run) {
  const Observed& observed = run.observed;
  const Observed& predicted = run.predicted;
  ++group.runs;
  RunErrors& all = group.errors;
  for (const auto& [figure, errors] :
       {std::pair{&Observed::time_s, &all.time},
        std::pair{&Observed::first_token_s, run.has_load ? &all.first_token : &all.time},
        std::pair{&Observed::token_s, &all.token},
        std::pair{&Observed::tokens_per_s, &all.tokens_per_s}}) {
    const std::optional<double>& ours = predicted.*figure;
    const std::optional<double>& theirs = observed.*figure;
    if (ours && theirs) errors->push_back((*ours / *theirs) - 1);
  }
  if (observed.memory && predicted.memory)
    (observed.memory->counter == MemoryCounter::Allocated ? group.errors.allocated
                                                          : group.errors.reserved)
        .push_back((predicted.memory->bytes / observed.memory->bytes) - 1);
  if (!observed.fitted) return;
  ++(*observed.fitted ? group.fitted : group.out_of_memory);
  if (predicted.fitted != observed.fitted) ++(*observed.fitted ? group.false_alarms : group.missed);
}

RunGroup& group_named(std::vector<RunGroup>& groups, const std::string& name) {
  const auto known = std::ranges::find(groups, name, &RunGroup::name);
  return known != groups.end() ? *known : groups.emplace_back(name);
}

RunLine run_of_log(TrainingRecord& log, const std::optional<Cluster>& own) {
  RunLine line = logged_run(log, own ? own->device.name : "");
  if (!own)
    throw InputError(
        fmt::format("{}: is {}, which does not name its GPUs", log.path, log.title),
        fmt::format("name them, as in --cluster h100:{}", log.job.at(JobFact::Gpus).text));
  check_recorded_gpus(cluster_of_run(line, *own), log);
  return line;
}

}  // namespace

RunComparison compare_runs(const Input& file, const std::optional<Cluster>& own,
                           const Reporter& reporter) {
  const EvidenceFile content(file.name(), file.unpacked_text());
  if (is_serving_benchmark(content))
    throw InputError(file.name() + ": is a serving benchmark, which does not say what served it",
                     "put the plan of --task serve first: tp-plan compare PLAN FILE");
  std::optional<TrainingRecord> log = read_training_record(content);
  const std::vector<RunLine> lines = log ? std::vector{run_of_log(*log, own)}
                                         : read_run_lines(file.name(), content.text(), reporter);
  RunComparison comparison{.runs = std::vector<ComparedRun>(lines.size()), .log = std::move(log)};
  std::mutex speaking;
  for_each_in_parallel(length(lines), [&](int index) {
    comparison.runs[index] = compare_run(lines[index], own);
    const std::scoped_lock lock(speaking);
    reporter.progress(fmt::format("predicting run {} of {}", index + 1, lines.size()));
  });
  std::set<std::string> noted;
  for (const ComparedRun& run : comparison.runs) {
    for (const std::string& note : run.notes) {
      if (noted.insert(note).second) reporter.note(fmt::format("{}: model: {}", run.id, note));
    }
    if (!run.error.empty()) continue;
    add_to(group_named(comparison.by_source, run.source), run);
    add_to(group_named(comparison.by_target, run.target), run);
    add_to(comparison.all, run);
  }
  return comparison;
}

double mean_of(const std::vector<double>& errors) {
  return std::accumulate(errors.begin(), errors.end(), 0.0) / static_cast<double>(errors.size());
}

double median_size(std::vector<double> errors) {
  for (double& error : errors) error = std::abs(error);
  return median(std::move(errors));
}

double mean_size(const std::vector<double>& errors) {
  std::vector<double> sizes = errors;
  for (double& size : sizes) size = std::abs(size);
  return mean_of(sizes);
}

}  // namespace tp_plan
