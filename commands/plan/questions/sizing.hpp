#pragma once

#include <optional>
#include <string>
#include <vector>

#include "planner/search/search.hpp"

// The same workload on more or fewer devices.
namespace tp_plan {

struct FewestDevices {
  std::optional<SearchRequest> request;  // on the smallest cluster where a plan keeps its headroom
  int most_tried = 0;
  std::optional<SearchResult> search{};  // of `request`, if it has been made on the way
};

/// Tries every count within a node, and then whole nodes. With `scales_batch`, each count gets
/// its own default batch.
FewestDevices fewest_devices(const SearchRequest& request, bool scales_batch,
                             const Reporter& reporter = {});

struct SweepPoint {
  int devices = 0;
  std::optional<Candidate> best{};
  std::string obstacle{};  // Why there is no plan, if there is none.
  double efficiency = 0;   // throughput for each device, against that of the first point that fits
};

/// `counts` ascend, and are at most `largest_size`.
std::vector<SweepPoint> sweep_devices(const SearchRequest& request, const std::vector<int>& counts,
                                      const Reporter& reporter = {});

}  // namespace tp_plan
