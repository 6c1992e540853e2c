#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "backend/runtime/runner.hpp"
#include "core/reporter.hpp"
#include "cost/measurements.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

/// Executes a plan one step at a time, and keeps what it measures. A run on data may be
/// long, so of its earlier steps only the losses are kept, and of the earliest nothing.
class TimedRun {
 public:
  TimedRun(Plan plan, Program program, RunSettings settings, const ExecutionContext& context);

  /// Throws a RunError if the loss or the gradient norm is not finite.
  const StepStatistics& step(HostTensors* dump = nullptr);
  [[nodiscard]] Runner& runner() { return *runner_; }
  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Measurements measurements() const;

 private:
  [[nodiscard]] std::vector<SignatureTiming> timings() const;

  Plan plan_;
  int cores_;
  bool keeps_all_steps_;
  bool has_timings_;
  int first_step_;
  std::unique_ptr<Runner> runner_;
  std::deque<double> earlier_losses_;
  std::deque<StepStatistics> steps_;
  /// StepResult::seconds of the latest steps. The warm-up is among them only while it is alone.
  std::deque<std::vector<std::vector<double>>> seconds_;
};

/// Measures several plans for one cluster, with seeded weights. As many as fit in memory take
/// turns, one step each, so that a slow period of the machine affects them all alike.
std::vector<Measurements> measure_in_turn(const std::vector<Plan>& plans, int steps,
                                          const ExecutionContext& context,
                                          const Reporter& reporter = {});

}  // namespace tp_plan
