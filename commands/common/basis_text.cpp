#include "commands/common/basis_text.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "commands/common/table.hpp"
#include "commands/common/workload_text.hpp"
#include "cost/frameworks/target.hpp"
#include "cost/measured_layouts.hpp"
#include "planner/confidence.hpp"
#include "planner/fast_settings.hpp"

namespace tp_plan {
namespace {

std::string grounds(Platform platform, Basis basis) {
  const auto& [cluster, target] = platform;
  if (basis == Basis::Measured)
    return !target.traits.own_backend
               ? fmt::format("runs of {} on this cluster", target.name)
               : counted(cluster.calibration_runs, "measured run") + " of this cluster";
  std::string text =
      basis == Basis::Datasheet ? "this GPU's datasheet" : "published measurements of this GPU";
  if (cluster.device.basis == Basis::Measured) text = "this cluster's kernel timings";
  if (std::ranges::count(cluster.links, Basis::Measured, &Link::basis) > 0)
    text += ", this cluster's link timings";
  if (target.traits.own_backend)
    return text +
           ". tp-plan's own backend has not been timed on it, so it pays the overheads of the best "
           "measured software";
  return fmt::format(
      "{} and published runs of {}", text,
      target.name == "generic" || target.traits.wraps_module ? "similar software" : target.name);
}

std::string range_remark(Platform platform, Basis basis) {
  const auto& [cluster, target] = platform;
  if (cluster.device.kind == DeviceKind::Cpu) return "";
  if (target.traits.own_backend || basis == Basis::Datasheet ||
      (target.traits.wraps_module && basis != Basis::Measured))
    return ", judging by the errors on other software and GPUs";
  return fmt::format("; {:.0f}% of published runs were missed by less", 100 * kRangeCoverage);
}

std::string times_basis_text(const Plan& plan, const Prediction& prediction) {
  const ErrorRange range = error_range(plan, prediction);
  if (prediction.is_timed)
    return "This layout's time is the one that was measured on this cluster.\n";
  const bool is_guess =
      plan.cluster.device.kind == DeviceKind::Cpu && range.basis != Basis::Measured;
  return fmt::format("Times rest on {}.\nExpect {} to {}{}.\n",
                     is_guess ? "a guess at a CPU's speed; `tp-plan calibrate` measures this one"
                              : grounds(plan.platform(), range.basis),
                     format_seconds(prediction.step_time_s / (1 + range.time)),
                     format_seconds(prediction.step_time_s * (1 + range.time)),
                     range_remark(plan.platform(), range.basis));
}

}  // namespace

std::string failure_text(const Plan& plan) {
  const std::int64_t memory = plan.cluster.device.memory_bytes;
  const std::int64_t usable = usable_bytes(plan.platform(), memory);
  if (usable == memory) return "";
  return fmt::format(
      "A plan that needed {} has run out of memory on this cluster, so that counts as the capacity "
      "in place of {}.\n",
      format_bytes(usable), format_bytes(memory));
}

std::string basis_text(const Plan& plan, const Prediction& prediction) {
  const auto settings = settings_in_effect(plan);
  return failure_text(plan) +
         (settings.empty() ? ""
                           : fmt::format("Settings in effect: {}.\n", settings_text(settings))) +
         times_basis_text(plan, prediction);
}

}  // namespace tp_plan
