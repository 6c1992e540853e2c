#pragma once

#include <optional>
#include <string>

#include "commands/plan/load/outcome.hpp"

namespace tp_plan {

/// The report on a plan under a load. `search` has what a search for the same question finds.
std::string load_report_page(const ServingCandidate& subject,
                             const std::optional<LoadOutcome>& search);

}  // namespace tp_plan
