#pragma once

#include <string>

#include "exports/shell.hpp"
#include "planner/serving/engine.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// A client that sends a plan's load to http://$host:$port.
struct Benchmark {
  Script script;
  std::string result_file;
  std::string trace{};  // the text of the file that $trace must name, if the load is a trace
};

/// The engine's own client, or vLLM's where that cannot make the load.
Benchmark benchmark_of(Engine engine, const Load& load, const LatencyLimits& limits);

}  // namespace tp_plan
