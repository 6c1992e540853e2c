#pragma once

#include <string>

#include "calibration/readers/run_lines.hpp"
#include "calibration/readers/training_record.hpp"

namespace tp_plan {

/// The measured run that a Megatron log stands for, on GPUs of this name. What a run's keys cannot
/// express is added to the log's caveats. Any other record is refused, as it needs its plan.
RunLine logged_run(TrainingRecord& log, const std::string& gpu);

}  // namespace tp_plan
