#pragma once

#include <functional>
#include <vector>

#include "planner/search/search.hpp"

// More GPUs must never give a worse plan, so a search covers the parts of its cluster too.

namespace tp_plan {

/// The most devices that the cluster's description extends to.
int largest_size(const Cluster& cluster);

/// The same hardware in another number; of a mixed cluster, its first ranks.
Cluster resized(const Cluster& cluster, int devices);

/// The indices of a mixed cluster's groups, gathered by their hardware.
std::vector<std::vector<int>> gpu_kinds(const Cluster& cluster);

/// The groups of a mixed cluster that have these indices, as a cluster of their own.
Cluster of_groups(const Cluster& cluster, const std::vector<int>& indices);
/// The job on those groups alone.
SearchRequest on_groups(SearchRequest request, const std::vector<int>& indices);

/// One program on one part of the cluster. Its layouts have from `least_devices` up to all of that
/// part's, and between those counts no link level starts or stops to matter.
struct Scope {
  SearchRequest request;
  int least_devices = 1;
  bool is_whole = true;  // the largest part that the pins can use; the others only have to beat it
};

/// For each of the request's programs: the cluster, each choice of its kinds of GPU, and one
/// domain of each link level, such as a single node. Programs that refuse the pins are left out.
std::vector<Scope> scopes_of(const SearchRequest& request);

/// A scope that the pins do not suit throws an InputError. The first is passed on if all do.
void for_each_scope(const std::vector<Scope>& scopes,
                    const std::function<void(const Scope&)>& visit);

}  // namespace tp_plan
