#pragma once

#include "calibration/readers/logged_job.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

/// What a log of this training plan would say. A fact that cannot matter to it is left out.
JobFacts facts_of_plan(const Plan& plan);

}  // namespace tp_plan
