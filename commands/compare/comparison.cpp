#include "commands/compare/comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

double step_spread(const Measurements& measurements) {
  std::vector<double> distances = measurements.settled_times();
  const double middle = median(distances);
  for (double& time : distances) time = std::abs((time / middle) - 1);
  return median(distances);
}

Comparison compare(const Plan& plan, const Measurements& measurements, const std::string& source) {
  if (measurements.plan_fingerprint != plan_fingerprint(plan)) {
    throw InputError(
        source + ": plan_fingerprint: these stats were measured on another plan",
        "name the plan that was run, or run this one with `tp-plan run PLAN -o STATS`");
  }
  if (measurements.device_kind != plan.cluster.device.kind) {
    throw InputError(
        fmt::format("{}: device_kind: measured on {}, but the plan is for {}", source,
                    name_of(measurements.device_kind), plan.cluster.device.name),
        measurements.device_kind == DeviceKind::Cpu
            ? fmt::format("add --cluster cpu:{} to predict the same sharding on CPU ranks",
                          plan.cluster.devices)
            : "add --cluster with the GPUs that it ran on");
  }
  if (const auto& planned = plan.workload.inference;
      planned && measurements.output_len < planned->output_len) {
    throw InputError(fmt::format("{}: output_len: the run stopped after {} of the plan's {} tokens",
                                 source, measurements.output_len, planned->output_len),
                     "run it without --stop-token");
  }
  Plan as_run = plan;
  // The run's KV cache was in the compute dtype unless it ran on CPU ranks, and no backend has one
  // in fp8.
  const std::optional<Inference>& inference = plan.workload.inference;
  const bool cache_changed = inference && (is_quantised(inference->kv_dtype) ||
                                           measurements.device_kind == DeviceKind::Gpu);
  if (measurements.dtype && (measurements.dtype != plan.workload.precision() || cache_changed))
    as_run.workload.set_precision(*measurements.dtype);
  as_run.cluster.device.attention = measurements.attention.value_or(plan.cluster.device.attention);
  if (const auto fault = workload_fault(plan.graph, plan.cluster, as_run.workload))
    throw InputError(source + ": dtype: " + fault->problem,
                     "compare on the cluster that it ran on");
  const Prediction prediction =
      predict(lower(as_run, {.dropout = measurements.dropout}), as_run.platform());
  Comparison comparison{{prediction.generation ? "total" : "step", prediction.step_time_s,
                         measurements.step_time_s()},
                        {},
                        step_spread(measurements),
                        prediction.fullest_stage().reserved_bytes,
                        measurements.peak_memory_bytes()};
  if (const auto& times = prediction.generation) {
    comparison.tokens = {{"first token", times->first_token_s, measurements.first_token_s()}};
    if (measurements.output_len > 1)
      comparison.tokens.push_back({"token", times->token_s, measurements.token_s()});
  }
  if (measurements.timings.empty()) return comparison;
  std::vector<ComparedTime>& parts = comparison.parts;
  for (const auto& [signature, calls, seconds] : measurements.timings) {
    const auto known = std::ranges::find(parts, share_name(signature), &ComparedTime::name);
    ComparedTime& part =
        known != parts.end() ? *known : parts.emplace_back(std::string(share_name(signature)));
    const double calls_on_a_stage = static_cast<double>(calls) / plan.layout.pp;
    part.predicted_s += calls_on_a_stage * busy_seconds(signature, plan.cluster);
    part.measured_s += calls_on_a_stage * seconds;
  }
  std::ranges::stable_sort(parts, std::greater<>(), &ComparedTime::measured_s);
  const bool hides_decoding = prediction.generation && measurements.device_kind == DeviceKind::Gpu;
  ComparedTime waiting{hides_decoding ? "decode graphs, waiting" : "waiting",
                       comparison.step.predicted_s, comparison.step.measured_s};
  for (const ComparedTime& part : parts) {
    waiting.predicted_s -= part.predicted_s;
    waiting.measured_s -= part.measured_s;
  }
  constexpr double kRounding = 1e-9;
  if (waiting.predicted_s < kRounding) waiting.predicted_s = 0;
  waiting.measured_s = std::max(0.0, waiting.measured_s);
  parts.push_back(waiting);
  return comparison;
}

}  // namespace tp_plan
