#pragma once

#include <optional>
#include <string>

#include "backend/runtime/runner.hpp"
#include "commands/run/running.hpp"

// What training and generation both do before their first step and after their last.

namespace tp_plan {

/// Also points the graph's parameters at the layout that the checkpoint has.
Weights open_weights(Graph& graph, const RunOptions& options);
/// Tells one checkpoint from another by a sample of each tensor, as they may be huge.
std::string weights_digest(const Weights& weights);

/// Whether the folder has a config.json that describes another model than the graph's. Weights of
/// the right shapes may still belong to a model with another RoPE base or activation.
bool has_other_config(const std::string& folder, const Graph& graph);

/// Checks the weights against the Program, and that all processes have the same inputs.
RunSettings run_settings(const Plan& plan, const Program& program, Weights weights,
                         const RunOptions& options, const RunSite& site);

}  // namespace tp_plan
