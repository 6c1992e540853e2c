#include "planner/sample_lengths.hpp"

#include <algorithm>
#include <cmath>

namespace tp_plan {
namespace {

/// The most that a sample's length differs from the mean.
double length_spread(const Workload& workload, double mean) {
  return std::min(mean, static_cast<double>(workload.seq_len) - mean);
}

}  // namespace

std::int64_t packed_window(const Workload& workload) {
  if (!workload.mean_len || !workload.packing) return 0;
  const auto mean = static_cast<double>(*workload.mean_len);
  const double spread = length_spread(workload, mean);
  const auto sequence = static_cast<double>(workload.seq_len);
  // A token of a sample of length l sees l/2 keys on average, and long samples have more tokens. A
  // window w shows it w - w²/2s of a sequence s.
  const double keys = ((mean * mean) + (spread * spread / 3)) / (2 * mean);
  return std::max<std::int64_t>(
      1, std::llround(sequence * (1 - std::sqrt(std::max(0.0, 1 - (2 * keys / sequence))))));
}

Plan at_usual_length(Plan plan) {
  Workload& workload = plan.workload;
  if (!workload.mean_len || workload.packing) return plan;
  const auto mean = static_cast<double>(*workload.mean_len);
  // Ranks wait for each other, so the longest sample of all their micro-batches sets the pace.
  const auto samples = static_cast<double>(plan.graph.dims[kBatchDim].size);
  const double longest = mean + (length_spread(workload, mean) * (samples - 1) / (samples + 1));
  workload.seq_len = plan.graph.dims[kSeqDim].size = std::clamp<std::int64_t>(
      std::llround(longest), std::min(std::int64_t{2} * plan.layout.cp, workload.seq_len),
      workload.seq_len);
  return plan;
}

double real_tokens(const Workload& workload) {
  const std::int64_t each =
      workload.packing ? workload.seq_len : workload.mean_len.value_or(workload.seq_len);
  return static_cast<double>(each * workload.global_batch);
}

}  // namespace tp_plan
