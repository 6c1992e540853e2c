#include <fmt/format.h>

#include "cli/table.hpp"
#include "cli/text.hpp"

namespace tp_plan {
namespace {

/// A parameter's name and value, in the terms of a datasheet.
std::vector<std::pair<std::string, std::string>> headline_rates(const Cluster& cluster,
                                                                bool tiled) {
  const DeviceSpec& device = cluster.device;
  const double peak = device.peak_flops[ordinal(usual_dtype(device))];
  std::vector<std::pair<std::string, std::string>> rates;
  for (const KernelKind kind :
       {KernelKind::Matmul, tiled ? KernelKind::TiledAttention : KernelKind::Attention,
        tiled ? KernelKind::TiledAttentionBackward : KernelKind::AttentionBackward}) {
    rates.emplace_back(name_of(kind),
                       format_count(peak * device.rates(kind).compute_efficiency) + "FLOP/s");
  }
  for (const KernelKind kind : {KernelKind::Norm, KernelKind::Activation, KernelKind::AdamW}) {
    rates.emplace_back(
        name_of(kind),
        format_count(device.memory_bandwidth * device.rates(kind).memory_efficiency) + "B/s");
  }
  for (const Link& link : cluster.links) {
    rates.emplace_back(link.name + " all_reduce",
                       format_count(link.bandwidth * link.efficiency(CommKind::AllReduce)) + "B/s");
    rates.emplace_back(link.name + " latency", format_seconds(link.latency_s));
  }
  rates.emplace_back("jitter", signed_percent(cluster.jitter - 1));
  return rates;
}

}  // namespace

std::string comparison_text(const Plan& plan, const Comparison& comparison) {
  Table table("<>>>");
  table.add({"", "predicted", "measured", "error"});
  const auto add = [&](const std::string& name, const ComparedTime& time, bool with_error) {
    table.add({name, format_seconds(time.predicted_s), format_seconds(time.measured_s),
               with_error ? signed_percent(time.error()) : ""});
  };
  for (const ComparedTime& time : comparison.tokens) add(time.name, time, true);
  add(comparison.step.name, comparison.step, true);
  for (const ComparedTime& part : comparison.parts)
    add("  " + part.name, part, &part != &comparison.parts.back());
  const double memory_ratio = static_cast<double>(comparison.predicted_peak_bytes) /
                              static_cast<double>(comparison.measured_peak_bytes);
  table.add({"peak memory", format_bytes(comparison.predicted_peak_bytes),
             format_bytes(comparison.measured_peak_bytes), signed_percent(memory_ratio - 1)});
  return fmt::format("{} ({}), {}\n\n{}\nThe measured steps themselves spread by ±{}.\n",
                     plan_title(plan),
                     plan.cluster.calibration_runs > 0 ? "calibrated" : "not calibrated",
                     describe_layout(plan), table.text(), percent(comparison.spread));
}

std::string calibration_text(const Calibration& calibration) {
  Table table("<>>");
  table.add({"", "before", "after"});
  const bool tiled = calibration.after.device.attention == AttentionMethod::Tiled;
  const auto before = headline_rates(calibration.before, tiled);
  const auto after = headline_rates(calibration.after, tiled);
  for (std::size_t i = 0; i < before.size(); ++i)
    table.add({before[i].first, before[i].second, after[i].second});
  table.add({"error of the rates alone", percent(calibration.model_error_before),
             percent(calibration.model_error_after)});
  return fmt::format("{}, fitted to {}; it keeps {}\n\n{}", calibration.after.name,
                     counted(calibration.runs, "run"),
                     counted(std::ssize(calibration.after.timings), "exact timing"), table.text());
}

std::string tuning_text(const Tuning& tuning) {
  Table table("><>>>><");
  table.add({"round", "layout", "predicted", "measured", "error", "spread"});
  for (std::size_t round = 0; round < tuning.rounds.size(); ++round) {
    for (const Trial& trial : tuning.rounds[round]) {
      const char* const remark = trial.measured_s == tuning.measured_s ? "fastest" : "";
      table.add({std::to_string(round + 1), describe_layout(trial.plan),
                 format_seconds(trial.predicted_s), format_seconds(trial.measured_s),
                 signed_percent((trial.predicted_s / trial.measured_s) - 1),
                 "±" + percent(trial.spread), trial.keeps_limits ? remark : "too slow"});
    }
  }
  if (!tuning.keeps_limits)
    return fmt::format(
        "{}\n\n{}\nNo plan kept the limits when it ran. Give a smaller --batch, or looser "
        "limits.\n",
        plan_title(tuning.best.plan), table.text());
  return fmt::format(
      "{}\n\n{}\nFastest: {}, measured at {} and now predicted at {}.\n{}\n",
      plan_title(tuning.best.plan), table.text(), describe_layout(tuning.best.plan),
      format_seconds(tuning.measured_s), format_seconds(tuning.best.prediction.step_time_s),
      tuning.settled ? "Planning again after calibration found nothing better."
                     : "The calibrated planner has yet another plan to try; raise --rounds.");
}

}  // namespace tp_plan
