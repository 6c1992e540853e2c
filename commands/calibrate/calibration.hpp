#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/launch/world.hpp"
#include "calibration/fit/fit_report.hpp"
#include "calibration/fit/run_fit.hpp"
#include "commands/common/input.hpp"
#include "core/reporter.hpp"
#include "cost/measurements.hpp"

namespace tp_plan {

struct Calibration {
  Cluster before;
  Cluster after;
  int runs = 0;
  /// How far the model alone, without any exact timing, is from the timings, weighted by their
  /// time.
  double model_error_before = 0;
  double model_error_after = 0;
  FitReport report{};
};

/// Fits a cluster to files of any format in calibration/readers/. With no files, it benchmarks this
/// machine instead.
Calibration calibrate(const Cluster& cluster, const std::vector<Input>& files,
                      const Reporter& reporter = {}, ProcessWorld& world = lone_process());

/// Like `calibrate` on the plan's cluster, where logs and traces are those of that plan.
Calibration calibrate_with_plan(const Input& plan_file, const std::vector<Input>& files,
                                const Reporter& reporter = {});

/// The cluster of a plan file, fitted to how that plan ran.
Calibration calibrate_to_plan(const Input& file, const Observed& observed,
                              const Reporter& reporter = {});

struct PresetCalibration {
  std::shared_ptr<const Json> fit;  // a file for cost/data/
  FitReport report{};
  /// For whole runs: under each source's name, the fit as it would be without that source.
  std::shared_ptr<const Json> without{};
};

PresetCalibration calibrate_presets(const std::vector<Input>& files,

                                    const Reporter& reporter = {});

}  // namespace tp_plan
