#include "calibration/readers/step_reports.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

constexpr double kStillWarming = 1.05;  // times the median of the later reports
constexpr double kSlowReport = 1.25;
constexpr double kOtherRun = 1.1;  // Ranks time one step within a few percent of each other.
constexpr int kMostWarmUpReports = 20;

std::vector<double> counted_times(std::span<const StepReport> reports) {
  std::vector<double> times;
  for (const StepReport& report : reports) {
    if (!report.omission) times.push_back(report.unit_s);
  }
  return times;
}

/// Compilation, autotuning and the capture of CUDA graphs can take several steps.
void extend_warm_up(std::span<StepReport> reports) {
  if (reports[0].omission != Omission::WarmUp) return;
  for (int index = 1; index < std::min(length(reports), kMostWarmUpReports); ++index) {
    if (reports[index].omission) continue;
    const std::vector<double> later = counted_times(reports.subspan(index + 1));
    if (later.empty() || reports[index].unit_s <= kStillWarming * median(later)) return;
    reports[index].omission = Omission::WarmUp;
  }
}

/// A trainer that evaluates or saves at every report leaves no other steps to count.
std::string admit_paused_steps(std::vector<StepReport>& reports) {
  if (!counted_times(reports).empty()) return "";
  for (StepReport& report : reports) {
    if (report.omission == Omission::Evaluation || report.omission == Omission::Checkpoint)
      report.omission.reset();
  }
  return "Every report comes after an evaluation or a checkpoint, so those steps count, and their "
         "time may be too long.";
}

std::optional<double> units_by_clock(const std::vector<StepReport>& reports) {
  constexpr double kShortestGap = 0.1;  // Stamps have milliseconds.
  std::vector<double> units;
  for (int index = 1; index < length(reports); ++index) {
    const StepReport& report = reports[index];
    const std::optional<double>& before = reports[index - 1].clock_s;
    if (report.omission || !report.clock_s || !before) continue;
    const double gap_s = *report.clock_s - *before;
    if (gap_s >= kShortestGap)
      units.push_back(gap_s / static_cast<double>(report.steps) / report.unit_s);
  }
  return units.empty() ? std::nullopt : std::optional(median(units));
}

}  // namespace

void StepReports::disturb(Omission cause) {
  if (!pending_ && !reports_.empty()) pending_ = cause;
}

void StepReports::add(StepReport report) {
  const auto [place, is_new] = reports_.emplace(report.step, report);
  StepReport& known = place->second;
  // Another rank's late copy of a report is not the one that an event has disturbed.
  const bool is_late_copy = !is_new && pending_ != Omission::WarmUp;
  if (!is_late_copy && pending_) known.omission = std::exchange(pending_, std::nullopt);
  if (is_new) is_out_of_memory_ = false;
  if (is_new || known.omission || report.step <= 1) return;
  repeated_.insert(report.step);
  const double ratio = std::max(report.unit_s / known.unit_s, known.unit_s / report.unit_s);
  if (ratio > kOtherRun) contradicted_.emplace(report.step, ratio);
}

std::vector<StepReport> StepReports::with_omissions() const {
  std::vector<StepReport> all;
  all.reserve(reports_.size());
  for (const auto& [step, report] : reports_) all.push_back(report);
  for (int index = 1; index < length(all); ++index)
    all[index].steps = all[index].step - all[index - 1].step;
  StepReport& first = all[0];
  if (all.size() > 1 && first.step > 0 && first.step % all[1].steps == 0)
    first.steps = all[1].steps;
  // An excerpt may begin long after the warm-up.
  if (first.step <= first.steps) first.omission = Omission::WarmUp;
  for (const auto& [step, cause] : disturbed_) {
    const auto report = std::ranges::lower_bound(all, step, {}, &StepReport::step);
    if (report != all.end() && !report->omission && step > report->step - report->steps)
      report->omission = cause;
  }
  return all;
}

SteadySteps StepReports::steady() const {
  ensure(!reports_.empty(), "a log without reports is refused by its reader");
  if (2 * contradicted_.size() > repeated_.size()) {
    const auto [step, ratio] = *contradicted_.begin();
    throw InputError(
        fmt::format("{}: holds two runs: step {} is reported twice, at speeds {:.0f}% apart", path_,
                    step, 100 * (ratio - 1)),
        "save each run's output in a file of its own");
  }
  std::vector<StepReport> reports = with_omissions();
  SteadySteps steady{.caveat = admit_paused_steps(reports)};
  extend_warm_up(reports);
  if (counted_times(reports).empty())
    throw InputError(fmt::format("{}: has no step to count: up to step {}, all are left out as {}",
                                 path_, reports.back().step,
                                 name_of(reports.back().omission.value_or(Omission::WarmUp))),
                     "let it run until it has reported a few more steps");
  const double usual = median(counted_times(reports));
  for (StepReport& report : reports) {
    if (!report.omission && report.unit_s > kSlowReport * usual) report.omission = Omission::Slow;
    (report.omission ? steady.left_out[*report.omission] : steady.counted) += report.steps;
    if (!report.omission) steady.reports.insert(report.step);
  }
  std::vector<double> times = counted_times(reports);
  steady.unit_s = median(times);
  for (double& time : times) time = std::abs((time / steady.unit_s) - 1);
  steady.spread = median(times);
  steady.units_by_clock = units_by_clock(reports);
  return steady;
}

}  // namespace tp_plan
