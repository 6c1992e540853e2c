#pragma once

#include <optional>

#include "calibration/measured_runs.hpp"
#include "planner/serving/serving_prediction.hpp"

namespace tp_plan {

/// A measured deployment under its load. It keeps its lowered instructions, so that a fit can try
/// many prices on it.
class ServedRun {
 public:
  explicit ServedRun(ServingPlan plan);

  [[nodiscard]] const ServingPlan& plan() const { return plan_; }
  /// Whether it is predicted to start.
  [[nodiscard]] bool fits() const { return fits_; }

  /// A run really happened, so it always has times. If it is predicted not to fit, nothing is known
  /// of its cache, which is then taken never to run out.
  [[nodiscard]] ServingPrediction predict() const;
  /// The same with the rates of another cluster and target.
  [[nodiscard]] ServingPrediction predict(const Cluster& cluster, const SharedTarget& target) const;

 private:
  struct Lowered {
    IterationCosts costs;
    ServerMemory memory;
  };

  Lowered lower_pool(const Pool& pool, const Speculation& speculation);

  ServingPlan plan_;
  bool fits_ = true;
  Lowered decode_;
  std::optional<Lowered> prefill_;
};

/// The prediction's figures, in the form of a measured run's.
Observed served_figures(const ServingPrediction& prediction);

}  // namespace tp_plan
