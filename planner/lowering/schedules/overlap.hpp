#pragma once

#include <string>
#include <string_view>

#include "planner/plan.hpp"

// Where a target's settings `pipeline_overlap` and `expert_overlap` take effect. Functions that
// return a text give the reason why they do not, or an empty one.

namespace tp_plan {

/// What keeps the target from overlapping the experts' exchange of this job, under any layout.
std::string_view expert_overlap_obstacle(const Graph& graph, const Target& target,
                                         const Workload& workload);
/// The same for a layout that may lack its schedule and chunks.
std::string_view expert_overlap_obstacle(const Graph& graph, const Target& target,
                                         const Workload& workload, const Layout& layout);

/// What the target overlaps under a layout that has its schedule.
Overlap overlap_of(const Graph& graph, const Target& target, const Workload& workload,
                   const Layout& layout);
inline Overlap overlap_of(const Plan& plan) {
  return overlap_of(plan.graph, plan.target, plan.workload, plan.layout);
}

/// Whether the user has asked for `expert_overlap`, which rules out the layouts that lack it.
bool demands_expert_overlap(const Target& target);

/// Why the target or its settings rule out a schedule on so many stages, with this recomputation.
std::string schedule_obstacle(const Target& target, Schedule schedule, int stages,
                              Recompute recompute);

}  // namespace tp_plan
