#pragma once

#include "backend/datasets/dataset.hpp"
#include "commands/common/timed_run.hpp"
#include "commands/run/checkpoints.hpp"

namespace tp_plan {

struct TrainingJob {
  int last_step = 0;  // of this call
  const Dataset* data = nullptr;
  const Dataset* held_out = nullptr;
  RunSaver* saver = nullptr;
};

/// Takes the steps, and between them reports, evaluates and saves as the options say.
Measurements run_training_loop(TimedRun& run, const TrainingJob& job, const RunOptions& options,
                               const RunSite& site);

}  // namespace tp_plan
