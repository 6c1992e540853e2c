#pragma once

#include "calibration/fit/least_squares.hpp"
#include "cost/frameworks/target.hpp"

namespace tp_plan {

/// No fitted value makes a kernel or a link faster than its own timings by more than this factor,
/// which stays within a tenth when values are rounded.
constexpr double kMostGainOverTimings = 1.099;

/// The unknown for a coefficient, with its prior's spread and the bounds that it cannot pass.
Unknown coefficient_unknown(Coefficient coefficient, double prior);

/// The unknown for the share of its timed rates that a GPU sustains over a whole run.
Unknown sustained_unknown(const DeviceSpec& device, double prior);

}  // namespace tp_plan
