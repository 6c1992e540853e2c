#pragma once

#include "cost/error_range.hpp"
#include "planner/plan.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {

JobKind job_kind(const Plan& plan);

ErrorRange error_range(const Plan& plan, const Prediction& prediction);

/// The memory that a stage should leave free: the stated headroom, or else the uncertainty of its
/// predicted need. A native plan's arena is exact, so only its context and communicators are
/// uncertain.
std::int64_t headroom_bytes(const Plan& plan, const Prediction& prediction,
                            const StageMemory& stage);

/// The most that any device needs.
std::int64_t most_needed_bytes(const Prediction& prediction);

/// The memory that the tightest stage has to spare beyond its headroom; negative if the plan does
/// not keep the headroom.
std::int64_t margin_bytes(const Plan& plan, const Prediction& prediction);

/// Whether the plan fits, but does not keep its headroom.
bool is_near_limit(const Plan& plan, const Prediction& prediction);

/// Estimates how much of a device's memory is left for a plan's buffers, before the plan is
/// lowered.
class MemoryBudget {
 public:
  MemoryBudget(Platform platform, const Headroom& headroom);

  /// An upper bound: no plan that keeps the stated headroom can use more.
  [[nodiscard]] double most_bytes(const DeviceSpec& device) const;
  /// What is left after the context, the framework's workspace and this many communicators.
  [[nodiscard]] double bytes(const DeviceSpec& device, int communicators,
                             bool keeps_headroom) const;

 private:
  const Cluster* cluster_;
  const Target* target_;
  Headroom headroom_;
  double doubt_;  // the relative uncertainty of the target's memory need
};

}  // namespace tp_plan
