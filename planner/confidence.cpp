#include "planner/confidence.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cost/frameworks/target.hpp"
#include "cost/measured_layouts.hpp"

namespace tp_plan {
namespace {

/// The relative uncertainty of the memory that the driver and NCCL take.
constexpr double kContextDoubt = 0.5;
/// The relative difference in time that is expected between two runs of the same launch.
constexpr double kRunToRun = 0.02;

}  // namespace

JobKind job_kind(const Plan& plan) {
  if (plan.workload.inference) return JobKind::Inference;
  return plan.graph.has_experts() ? JobKind::Experts : JobKind::Dense;
}

ErrorRange error_range(const Plan& plan, const Prediction& prediction) {
  ErrorRange range = error_range(plan.platform(), job_kind(plan),
                                 prediction.exposed_communication_s / prediction.step_time_s);
  if (prediction.is_timed) range = {Basis::Measured, kRunToRun, range.memory};
  return range;
}

std::int64_t headroom_bytes(const Plan& plan, const Prediction& prediction,
                            const StageMemory& stage) {
  if (prediction.headroom.is_stated()) return prediction.headroom.of(stage.capacity_bytes);
  if (prediction.has_run) return 0;
  return std::llround(!plan.target->traits.static_arena
                          ? error_range(plan.platform(), job_kind(plan)).memory *
                                static_cast<double>(stage.needed_bytes())
                          : kContextDoubt *
                                static_cast<double>(stage.device_bytes - stage.reserved_bytes));
}

std::int64_t most_needed_bytes(const Prediction& prediction) {
  return std::ranges::max(prediction.stages, {}, &StageMemory::needed_bytes).needed_bytes();
}

std::int64_t margin_bytes(const Plan& plan, const Prediction& prediction) {
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (const StageMemory& stage : prediction.stages)
    least = std::min(least, stage.spare_bytes() - headroom_bytes(plan, prediction, stage));
  return least;
}

bool is_near_limit(const Plan& plan, const Prediction& prediction) {
  return prediction.fits && margin_bytes(plan, prediction) < 0;
}

MemoryBudget::MemoryBudget(Platform platform, const Headroom& headroom)
    : cluster_(&platform.cluster),
      target_(&platform.target),
      headroom_(headroom),
      doubt_(target_->traits.static_arena ? 0 : error_range(platform, JobKind::Dense).memory) {}

double MemoryBudget::most_bytes(const DeviceSpec& device) const {
  const std::int64_t capacity = usable_bytes({*cluster_, *target_}, device.memory_bytes);
  return static_cast<double>(capacity - device.context_bytes - headroom_.of(capacity));
}

double MemoryBudget::bytes(const DeviceSpec& device, int communicators, bool keeps_headroom) const {
  const Target& target = *target_;
  const std::int64_t usable = usable_bytes({*cluster_, target}, device.memory_bytes);
  const auto capacity = static_cast<double>(usable);
  const double outside = static_cast<double>(device.context_bytes) +
                         target[Coefficient::ContextBytes] +
                         (static_cast<double>(communicators * device.communicator_bytes) *
                          target[Coefficient::Communicators]);
  const double room = capacity - outside - target[Coefficient::WorkspaceBytes];
  if (!keeps_headroom) return room;
  if (headroom_.is_stated()) return room - static_cast<double>(headroom_.of(usable));
  return room -
         (target.traits.static_arena ? kContextDoubt * outside : capacity * doubt_ / (1 + doubt_));
}

}  // namespace tp_plan
