#pragma once

#include <string>

#include "io/json.hpp"
#include "planner/plan.hpp"

namespace tp_plan {

constexpr int kNewestPlanVersion = 4;

Json layout_json(const Plan& plan);
Json workload_json(const Workload& workload, const Target& target);

/// A plan file. It holds its model and its cluster, so it needs no other file.
Json plan_json(const Plan& plan);
/// Of a plan for serving, this gives one server that decodes.
Plan read_plan(const JsonNode& document);
/// Reads a plan whose keys, but for its model, are those of `node`.
Plan read_plan_of(const JsonNode& node, const JsonNode& model, int version);

/// Identifies the plan that a stats file measured. It ignores the dtype, and the cluster's speeds
/// and names.
std::string plan_fingerprint(const Plan& plan);

}  // namespace tp_plan
