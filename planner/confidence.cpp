#include "planner/confidence.hpp"

#include <cmath>

namespace tp_plan {

ErrorRange error_range(const Plan& plan) {
  return error_range(plan.cluster, plan.workload.inference.has_value());
}

std::int64_t memory_doubt_bytes(const Plan& plan, const Prediction& prediction) {
  const StageMemory& stage = prediction.fullest_stage();
  if (!plan.cluster.target) return (stage.device_bytes - stage.reserved_bytes) / 2;
  return std::llround(static_cast<double>(stage.needed_bytes()) * error_range(plan).memory);
}

bool is_near_limit(const Plan& plan, const Prediction& prediction) {
  return prediction.fits &&
         prediction.fullest_stage().spare_bytes() < memory_doubt_bytes(plan, prediction);
}

}  // namespace tp_plan
