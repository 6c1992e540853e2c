#pragma once

#include <string>
#include <vector>

#include "planner/serving/serving_plan.hpp"

// What an engine asks of a whole deployment, beyond the rules for each server. The functions that
// return a string give the reason for a refusal, or an empty string.

namespace tp_plan {

enum class PoolRole : std::uint8_t { Both, Prefill, Decode };

/// Why the engine cannot run this server in that role.
std::string role_obstacle(const Plan& server, PoolRole role, const Speculation& speculation);

/// Why the engine cannot pass a cache from the one server to the other.
std::string transfer_obstacle(const Plan& prefill, const Plan& decode);

/// Where a server's GPUs start. A server lies within one node, or fills several.
struct ServerPlace {
  bool of_prefill_pool = false;
  int node = 0;
  int first_gpu = 0;
};

/// The servers in the order of their nodes. The larger ones are placed first.
std::vector<ServerPlace> server_places(const ServingPlan& plan);

struct ServerCount {
  int size = 1;
  int count = 0;
};

/// Whether the first `devices` GPUs hold those servers with none divided between two NVLink
/// domains. The search asks this of counts, before it has a plan to place.
bool fit_in_domains(const Cluster& cluster, int devices, ServerCount larger,
                    ServerCount smaller = {});

/// The nodes that the servers' places take.
int nodes_used(const ServingPlan& plan);

/// All of the above, and whether the servers' places lie within the cluster.
std::string deployment_obstacle(const ServingPlan& plan);

}  // namespace tp_plan
