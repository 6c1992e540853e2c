#pragma once

#include <optional>
#include <string>
#include <vector>

#include "calibration/fit/run_fit.hpp"
#include "calibration/fit/run_problem.hpp"

// What the fit of a user's cluster and the fit of the presets have in common.

namespace tp_plan {

struct UsableRun {
  RunCase run;
  std::string source;
  /// The logarithm of predicted over measured, before the fit. A run under a load needs none.
  std::optional<double> time_error;
};

UsableRun usable_run(RunCase run, std::string source, const Prediction& prediction);

/// The runs that can be predicted and have a measurement. The others are left out with a note.
std::vector<UsableRun> usable_runs(const std::vector<RunLine>& lines, const RunReader& read_run,
                                   const std::optional<Cluster>& own, const Reporter& reporter);

/// The weights of a run's time, of its memory reading, and of whether it fitted in memory.
RunProblem::Weights weights_of(const UsableRun& one, const std::vector<UsableRun>& all,
                               bool of_one_cluster);

/// The mean errors before and after the fit, in which every source counts equally.
RunFit summary_of(const RunProblem& problem, int runs);

/// To the four digits that files keep.
double rounded(double value);

}  // namespace tp_plan
