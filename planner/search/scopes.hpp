#pragma once

#include <functional>
#include <vector>

#include "planner/search/search.hpp"

// More GPUs must never give a worse plan, so a search covers the parts of its cluster too.

namespace tp_plan {

/// The most devices that the cluster's description extends to.
int largest_size(const Cluster& cluster);

/// The same hardware with another number of devices. A mixed cluster keeps its first ranks.
Cluster resized(const Cluster& cluster, int devices);

/// The same, but the machines stay as they are, so the GPUs in use share the RAM of idle ones.
Cluster on_same_hosts(const Cluster& cluster, int devices);
/// By how much that multiplies a GPU's share of the RAM.
double host_share_gain(const Cluster& cluster, int devices);

/// The indices of a mixed cluster's groups, gathered by their hardware.
std::vector<std::vector<int>> gpu_kinds(const Cluster& cluster);

/// The groups of a mixed cluster that have these indices, as a cluster of their own.
Cluster of_groups(const Cluster& cluster, const std::vector<int>& indices);
/// The same request on those groups alone.
SearchRequest on_groups(SearchRequest request, const std::vector<int>& indices);

/// One search: one program of the target, on one part of the cluster. Its layouts use from
/// `least_devices` up to all devices of that part, a range in which the same link levels matter.
struct Scope {
  SearchRequest request;
  int least_devices = 1;
  /// Whether this is the largest part that the pins can use; plans on others must beat it.
  bool is_whole = true;
};

/// For each of the request's programs: the cluster, each choice of its kinds of GPU, and one
/// domain of each link level, such as a single node. Programs that refuse the pins are left out.
std::vector<Scope> scopes_of(const SearchRequest& request);

/// Visits every scope. A visit throws an InputError if the pins do not suit its scope. The first
/// such error is rethrown only if every scope fails.
void for_each_scope(const std::vector<Scope>& scopes,
                    const std::function<void(const Scope&)>& visit);

}  // namespace tp_plan
