#include "commands/calibrate/launch_evidence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <optional>

#include "calibration/readers/megatron_run.hpp"
#include "commands/compare/record_summary.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// The fit would take a lower bound for the peak, and then let plans through that do not fit.
TrainingRecord with_peak_only(TrainingRecord record) {
  if (record.memory && record.memory->is_lower_bound) record.memory.reset();
  return record;
}

void check_same_outcome(const LaunchedRun& first, const LaunchedRun& run, const std::string& path) {
  if (run.observed.fitted != first.observed.fitted)
    throw InputError(
        fmt::format("{}: {}, unlike an earlier file of the same plan", path,
                    run.observed.fitted == false ? "ran out of memory" : "ran without failing"),
        "give only the files of the launch that you want to be predicted");
  if (run.plan.target->label() != first.plan.target->label())
    throw InputError(fmt::format("{}: is of {}, but an earlier file is of {}", path,
                                 run.plan.target->label(), first.plan.target->label()),
                     "calibrate on one framework's files at a time");
}

}  // namespace

void turn_logs_into_runs(std::vector<Evidence>& files, const Cluster& cluster) {
  for (Evidence& file : files) {
    if (!file.training) continue;
    TrainingRecord fitted = with_peak_only(*file.training);
    file.runs = {logged_run(fitted, cluster.device.name)};
    check_recorded_gpus(cluster, fitted);
    file.training->caveats = fitted.caveats;
  }
}

LaunchedRun joint_launch(const Plan& plan, std::vector<Evidence>& files) {
  std::vector<LaunchedRun> of_logs;
  std::vector<LaunchedRun> of_traces;
  for (Evidence& file : files) {
    if (!file.training) continue;
    TrainingRecord& record = *file.training;
    LaunchedRun run = launched_run(plan, record);
    if (record.work && !record.work->is_whole_step)
      throw InputError(
          file.path + ": has no step of the optimizer, so it holds only a part of a training step",
          "profile a whole step, or give the log; `compare` shows this trace's mix of kernels");
    if (record.memory && record.memory->is_lower_bound) run.observed.memory.reset();
    if (run.observed.time_s)
      file.summary = fmt::format(", whose step took {}", format_seconds(*run.observed.time_s));
    if (!record.work && !of_logs.empty()) check_same_outcome(of_logs[0], run, file.path);
    (record.work ? of_traces : of_logs).push_back(std::move(run));
  }
  // The profiler slows a step, so traces count only where there is no log.
  const std::vector<LaunchedRun>& runs = of_logs.empty() ? of_traces : of_logs;
  LaunchedRun joint = runs.at(0);
  std::vector<double> times;
  for (const LaunchedRun& run : runs) {
    if (run.observed.time_s) times.push_back(*run.observed.time_s);
    const std::optional<MemoryReading>& memory = run.observed.memory;
    if (memory && (!joint.observed.memory || memory->bytes > joint.observed.memory->bytes))
      joint.observed.memory = memory;
  }
  if (!times.empty()) joint.observed.time_s = median(times);
  return joint;
}

void describe_records(const std::vector<Evidence>& files, std::vector<FileReading>& readings) {
  for (int index = 0; index < length(files); ++index) {
    const Evidence& file = files[index];
    if (!file.training) continue;
    FileReading& reading = readings[index];
    // The file may hold a topology or nccl-tests too, which have a summary of their own.
    if (reading.summary != file.summary) reading.inferred.push_back("Also " + reading.summary);
    reading.format = file.training->format;
    reading.summary = file.training->title + file.summary;
    std::ranges::copy(record_remarks(*file.training), std::back_inserter(reading.inferred));
  }
}

}  // namespace tp_plan
