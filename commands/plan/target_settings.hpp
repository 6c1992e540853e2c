#pragma once

#include <string>
#include <vector>

#include "commands/plan/options.hpp"
#include "cost/frameworks/targets.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

/// The software with each KEY=VALUE of `--set`.
Software with_settings(Software software, const std::vector<std::string>& settings);

/// If the software names one of its programs, the request searches only that one.
void keep_stated_program(const Software& software, SearchRequest& request);

/// `--set recompute_experts=on` pins selective checkpointing.
void keep_recomputed_experts(SearchRequest& request);

/// The request searches only the programs that can follow all of the software's settings.
void keep_programs_with_settings(const Software& software, SearchRequest& request);

/// Whether a `--set` chooses among the target's programs.
bool names_program(const std::string& setting);

/// If CUDA graphs are pinned, the search may recompute only what they can replay.
void keep_pinned_graphs(SearchRequest& request);

/// The same job, with its layout and its program left to the search.
PlanOptions without_pins(PlanOptions options);

}  // namespace tp_plan
