#pragma once

#include <string>
#include <vector>

#include "backend/job/job.hpp"
#include "core/measurements.hpp"
#include "core/reporter.hpp"

namespace tp_plan {

struct Calibration {
  Cluster before;
  Cluster after;
  int runs = 0;
  /// How far the model alone, without any exact timing, is from the timings, weighted by their
  /// time.
  double model_error_before = 0;
  double model_error_after = 0;
};

/// Fits a cluster to stats files, or with none to a benchmark of this machine.
Calibration calibrate(const Cluster& cluster, const std::vector<std::string>& stats_files,
                      const Reporter& reporter = {}, Job& job = lone_job());

/// Refuses a mixed cluster for `command`: measurements do not say which GPU they were taken on.
void check_uniform(const Cluster& cluster, const std::string& command);

}  // namespace tp_plan
