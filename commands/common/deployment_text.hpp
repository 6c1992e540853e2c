#pragma once

#include <string>

#include "planner/serving/serving_prediction.hpp"

// What is printed about one deployment under a load.

namespace tp_plan {

/// Such as "tp=4 pp=2" or "tp=1 dp=8 ep=8".
std::string describe_server(const Layout& layout);

/// Such as "2 × tp=4".
std::string describe_pool(const Pool& pool);

/// The same, or such as "prefill 1 × tp=4, decode 3 × tp=4".
std::string describe_deployment(const ServingPlan& plan);

/// Such as "llama-3-8b on h100:8 with vllm".
std::string deployment_title(const ServingPlan& plan);

/// Lines on the types, the lengths, and what is assumed of the requests.
std::string requests_text(const ServingPlan& plan);

/// Such as "12.5 requests a second, at random" or "64 users".
std::string arrivals_text(const Load& load);

/// Such as "a mean first token within 1.00 s"; empty without limits.
std::string latency_limits_text(const LatencyLimits& limits);

/// A rate with three digits.
std::string rate_text(double per_s);

/// The means and percentiles, each with its range. The plan must fit.
std::string latencies_text(const ServingPlan& plan, const ServingPrediction& prediction);

/// Each pool's engine: its limits, its memory, and how full it runs.
std::string engines_text(const ServingPlan& plan, const ServingPrediction& prediction);

}  // namespace tp_plan
