#pragma once

#include <vector>

#include "calibration/fit/fit_report.hpp"
#include "calibration/readers/evidence.hpp"
#include "commands/compare/launched_run.hpp"

// Turns the logs and traces among the files of `calibrate` into what the fits take.

namespace tp_plan {

/// Without a plan, each Megatron log becomes a measured run on that cluster.
void turn_logs_into_runs(std::vector<Evidence>& files, const Cluster& cluster);

/// What the files agree on about this plan, which at least one of them must have a record of.
LaunchedRun joint_launch(const Plan& plan, std::vector<Evidence>& files);

/// Says how each log or trace was read. `readings` has an entry for each file.
void describe_records(const std::vector<Evidence>& files, std::vector<FileReading>& readings);

}  // namespace tp_plan
