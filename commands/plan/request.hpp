#pragma once

#include <cstdint>
#include <string>

#include "backend/launch/world.hpp"
#include "commands/plan/options.hpp"
#include "exports/request_change.hpp"
#include "planner/search/search.hpp"

namespace tp_plan {

/// Loads the model and the cluster, and checks the options against them.
SearchRequest make_request(const PlanOptions& options, const Reporter& reporter = {},
                           ProcessWorld& world = lone_process());

/// The same on a cluster that has been loaded.
SearchRequest make_request(const PlanOptions& options, Cluster cluster,
                           const Reporter& reporter = {});

/// Sets the request's target, which is named as `--target` takes it, with the settings of `--set`.
/// Throws an InputError if that software cannot launch the workload.
void plan_for_target(SearchRequest& request, const std::string& title,
                     const std::vector<std::string>& settings = {});

/// The options with the change that an exporter asks for.
PlanOptions changed(PlanOptions options, const RequestChange& change);

/// The default of `--global-batch`.
int usual_batch(const Cluster& cluster, std::int64_t seq_len, const Pins& pins);

/// The longest sequence that the model was trained on, and has positions for.
std::int64_t usable_positions(const Graph& graph);

}  // namespace tp_plan
