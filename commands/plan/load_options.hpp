#pragma once

#include <string>
#include <vector>

#include "commands/plan/options.hpp"
#include "planner/serving/serving_plan.hpp"

// The options of --task serve, and what they stand for. Each function throws an InputError for
// options that contradict each other.

namespace tp_plan {

/// Their part of the table of options.
std::vector<SearchOption> load_options(PlanOptions& options);

/// The options must have both lengths, or a trace. Without a rate, users or a trace, the load is
/// open and its rate is 0: it is to be found.
Load load_of(const PlanOptions& options);

Speculation speculation_of(const PlanOptions& options);

LatencyLimits latency_limits_of(const PlanOptions& options);

/// The keys of the engine's limits, in `--set`, in the pins of a pool and in a run's `software`.
const std::vector<std::string>& engine_keys();

/// Reads those of them that the object has.
EnginePins read_engine_pins(const JsonNode& object);

/// The engine's limits that `--set` pins.
EnginePins engine_pins_of(const PlanOptions& options);

/// The rest of `--set`, which are settings of the target.
std::vector<std::string> target_settings_of(const PlanOptions& options);

}  // namespace tp_plan
