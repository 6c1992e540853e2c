#pragma once

#include <vector>

#include "calibration/fit/run_fit.hpp"
#include "io/json.hpp"

namespace tp_plan {

/// Fits every target, GPU and kind of network that the runs have, starting from their data files.
/// `document` becomes run_fit.json. `without` gets, under each source's name, that file as it would
/// be if the source had been left out.
RunFit fit_presets_to_runs(Json& document, Json& without, const std::vector<RunLine>& lines,
                           const RunReader& read_run, const Reporter& reporter);

}  // namespace tp_plan
