#pragma once

#include <vector>

#include "core/json.hpp"
#include "planner/calibration/fit_errors.hpp"
#include "planner/calibration/timing.hpp"

namespace tp_plan {

/// The contents of kernel_fit.json. It starts from the datasheets and priors alone, whatever fit
/// is loaded. `errors` gets those of the loaded presets, and of the new ones.
Json fit_presets(const std::vector<Timing>& timings, FitErrors& errors, LeftOut& left_out);

}  // namespace tp_plan
