#pragma once

#include "backend/runtime/runner.hpp"
#include "commands/run/running.hpp"

namespace tp_plan {

/// Returns the step that this call ends with. It also gives `settings` their schedule, and leaves
/// the whole job's length in the recipe, for the checkpoints.
int settle_job_length(RunOptions& options, int global_batch, RunSettings& settings);

}  // namespace tp_plan
