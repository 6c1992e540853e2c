#pragma once

#include <optional>
#include <string>

#include "commands/common/command.hpp"
#include "commands/plan/options.hpp"
#include "commands/plan/questions/questions.hpp"

namespace tp_plan {

/// The answer of `plan --task serve`. `output` is the file that -o names.
Answer plan_for_load(PlanOptions options, const Questions& questions,
                     const std::optional<std::string>& output, const Environment& environment);

/// The options' cluster, with all the devices on which their plan file was searched.
Cluster offered_cluster(const PlanOptions& options, const Environment& environment);

}  // namespace tp_plan
