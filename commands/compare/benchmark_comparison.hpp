#pragma once

#include "calibration/readers/reader.hpp"
#include "commands/common/answer.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// Holds a plan against the results of a serving benchmark, each under its own load.
Answer compare_benchmarks(const ServingPlan& plan, const EvidenceFile& file);

}  // namespace tp_plan
