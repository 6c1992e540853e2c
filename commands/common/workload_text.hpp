#pragma once

#include <map>
#include <string>

#include "planner/plan.hpp"

namespace tp_plan {

/// Such as "llama-3-8b on h100:8 with megatron".
std::string plan_title(const Plan& plan);

/// Such as "Training in bf16, 64 sequences of 8,192 tokens a step".
std::string workload_text(const Plan& plan);

/// Lines that say which weights are trained or quantised, and what is assumed of the experts' load.
std::string premises_text(const Plan& plan);

std::string workload_and_premises_text(const Plan& plan);

/// Such as "compiled=true, moe_dispatcher=deepep".
std::string settings_text(const std::map<std::string, std::string>& settings);

}  // namespace tp_plan
