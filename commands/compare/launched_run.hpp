#pragma once

#include <string>
#include <vector>

#include "calibration/measured_runs.hpp"
#include "calibration/readers/training_record.hpp"
#include "planner/plan.hpp"

// A plan that another framework has run, with what came of it.

namespace tp_plan {

struct LaunchedRun {
  Plan plan;  // under the target that ran it
  Observed observed;
  std::vector<std::string> checked{};  // the facts in which the record and the plan agree
};

/// Holds the record against the plan, and refuses one of another job with all that differs. Lesser
/// differences are added to the record's caveats.
LaunchedRun launched_run(Plan plan, TrainingRecord& record);

/// Refuses a record from another kind of GPU, and adds a caveat if only its memory or its nodes
/// differ.
void check_recorded_gpus(const Cluster& cluster, TrainingRecord& record);

}  // namespace tp_plan
