#pragma once

#include <string>
#include <vector>

#include "calibration/measured_runs.hpp"
#include "core/reporter.hpp"

namespace tp_plan {

/// The mean relative error before and after a fit.
struct ErrorChange {
  int count = 0;
  double before = 0;
  double after = 0;
};

struct RunFit {
  int runs = 0;
  ErrorChange time{};
  ErrorChange memory{};
  std::vector<std::string> warnings{};
};

/// Fits the cluster, and the coefficients of its targets, to runs that were made on it, and records
/// their layouts in it. A run that cannot be predicted on the cluster is left out with a note.
RunFit fit_to_runs(Cluster& cluster, const std::vector<RunLine>& lines, const RunReader& read_run,
                   const Reporter& reporter);

/// Like fit_to_runs, for runs under a load that are already placed on the cluster.
RunFit fit_to_served(Cluster& cluster, std::vector<RunCase> runs, const Reporter& reporter);

/// Like fit_to_runs, for one plan that was made for the cluster.
RunFit fit_to_plan(Cluster& cluster, Plan plan, const Observed& observed, const Reporter& reporter);

}  // namespace tp_plan
