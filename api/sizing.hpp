#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/search/search.hpp"

// The same job on more or fewer devices.
namespace tp_plan {

/// The most devices that the cluster's description extends to.
int largest_size(const Cluster& cluster);

/// The same hardware in another number; of a mixed cluster, its first ranks.
Cluster resized(const Cluster& cluster, int devices);

/// The fastest plan that fits, if any does.
std::optional<Finalist> fastest_fit(SearchRequest request);

/// A request to serve on the largest power of two of the devices, if they are no such number and
/// nothing is pinned. tp can take all of those, which may keep limits that the whole lot misses.
std::optional<SearchRequest> on_round_count(const SearchRequest& request);

std::optional<Finalist> fastest_fit_on_all_or_round_count(const SearchRequest& request);

struct FewestDevices {
  std::optional<SearchRequest> request;  // on the smallest cluster where a plan fits
  int most_tried = 0;
};

/// Tries every count within a node, and then whole nodes. With `scales_batch`, each device keeps
/// its share of the global batch.
FewestDevices fewest_devices(const SearchRequest& request, bool scales_batch,
                             const Reporter& reporter = {});

struct SweepPoint {
  int devices = 0;
  std::optional<Finalist> best{};
  std::string obstacle{};  // without one
  double efficiency = 0;   // throughput for each device, against that of the first point that fits
};

/// `counts` ascend, and are at most `largest_size`.
std::vector<SweepPoint> sweep_devices(const SearchRequest& request, const std::vector<int>& counts,
                                      const Reporter& reporter = {});

}  // namespace tp_plan
