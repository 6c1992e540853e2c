#pragma once

#include "planner/plan.hpp"

// What stands against context and expert parallelism. Each reason is empty if nothing does.
namespace tp_plan {

/// Of the layout, only cp and its exchange are read.
std::string context_obstacle(const Graph& graph, std::int64_t seq_len, const Layout& layout);
/// The layout's ep and expert_tp, against its stages and the model.
std::string expert_obstacle(const Graph& graph, const Layout& layout);
std::string serving_obstacle(const Graph& graph, const Layout& layout);
/// Both of those, and whether the plan's strategies still suit its mesh.
std::string plan_obstacle(const Plan& plan);

/// The dimension of attention's queries whose heads an all-to-all shares out, or -1.
int exchanged_dim(const Shape& query, const Sharding& sharding, const Mesh& mesh, int cp);

}  // namespace tp_plan
