#pragma once

#include "calibration/measured_runs.hpp"
#include "calibration/readers/serving_benchmark.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// The plan's deployment under the load that the benchmark really made, as a measured run. A result
/// does not say how its lengths spread or what its prompts share, so those stay the plan's.
RunCase benchmark_run(ServingPlan plan, const ServingBenchmark& benchmark);

/// The same deployment on other GPUs, of which there must be enough.
ServingPlan moved_to(ServingPlan plan, const Cluster& cluster);

}  // namespace tp_plan
