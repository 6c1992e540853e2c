#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/reporter.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

/// The files, by their names, that transformers or PEFT read beside the weights: the config, and
/// the tokenizer of the folder that the run began with.
std::map<std::string, std::string> model_files(const Plan& plan,
                                               const std::optional<std::string>& source,
                                               bool only_adapters, const Reporter& reporter);

}  // namespace tp_plan
