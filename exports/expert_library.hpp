#pragma once

#include <map>
#include <string>

#include "planner/plan.hpp"

// What a launch needs if DeepEP or HybridEP carries its tokens to their experts.

namespace tp_plan {

/// The package to install, which is empty for any other dispatcher. Frameworks are written for one
/// major version of DeepEP.
std::string expert_library_package(const Plan& plan, int deepep_version);

std::map<std::string, std::string> expert_library_environment(const Plan& plan);

}  // namespace tp_plan
