#pragma once

#include <optional>

#include "commands/common/answer.hpp"
#include "commands/compare/launched_run.hpp"

namespace tp_plan {

/// Predicted against measured for a plan that another framework has run. There is no record if the
/// user has typed the outcome.
Answer compare_launch(const LaunchedRun& run, const std::optional<TrainingRecord>& record);

}  // namespace tp_plan
