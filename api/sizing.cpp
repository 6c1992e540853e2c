#include "api/sizing.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <set>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr int kMostDevicesTried = 16384;

/// 1 if one link joins any number.
int node_size(const Cluster& cluster) {
  if (cluster.links.empty()) return 1;
  const int devices = cluster.links[node_level(cluster)].devices;
  return devices == kMaxDevices ? 1 : devices;
}

/// The counts that can be had, in ascending order. The cluster's own is one of them.
std::vector<int> possible_counts(const Cluster& cluster) {
  const int node = node_size(cluster);
  // More ranks on one host would only share the same memory.
  const int most =
      cluster.host_cores > 0 ? cluster.devices : std::min(largest_size(cluster), kMostDevicesTried);
  std::set<int> counts = {cluster.devices};
  for (int count = 1; count <= most; count += count < node ? 1 : node) counts.insert(count);
  return {counts.begin(), counts.end()};
}

SearchRequest on_devices(SearchRequest request, int devices, bool scales_batch) {
  int& batch = request.workload.global_batch;
  if (scales_batch) {
    batch = static_cast<int>(std::min<std::int64_t>(
        ceil_div(batch, request.cluster.devices) * devices, kMaxGlobalBatch));
  }
  request.cluster = resized(request.cluster, devices);
  return request;
}

SweepPoint try_size(const SearchRequest& request, const Reporter& reporter) {
  SweepPoint point{request.cluster.devices};
  reporter.progress("planning on " + request.cluster.name);
  try {
    point.best = fastest_fit(request);
    if (!point.best) point.obstacle = "nothing fits";
  } catch (const InputError& error) {  // the pins or the batch do not suit this count
    point.obstacle = problem_of(error);
  }
  return point;
}

}  // namespace

int largest_size(const Cluster& cluster) {
  return cluster.links.empty() || !cluster.groups.empty() ? cluster.devices
                                                          : cluster.links.back().devices;
}

Cluster resized(const Cluster& cluster, int devices) {
  ensure(devices >= 1 && devices <= largest_size(cluster), "the cluster extends to the count");
  if (devices == cluster.devices) return cluster;
  Cluster other = part_of(cluster, 0, devices - 1);
  other.devices = devices;
  int left = devices;
  for (NodeGroup group : cluster.groups) {
    group.devices = std::min(group.devices, left);
    left -= group.devices;
    if (group.devices > 0) other.groups.push_back(std::move(group));
  }
  if (other.groups.size() == 1) other.groups.clear();
  if (cluster.host_cores > 0)
    other.device.memory_bytes = cluster.device.memory_bytes / devices * cluster.devices;
  if (cluster.name.ends_with(fmt::format(":{}", cluster.devices))) {
    other.name = fmt::format("{}:{}", cluster.name.substr(0, cluster.name.rfind(':')), devices);
  } else {
    other.name += fmt::format(", {} to {}", devices < cluster.devices ? "cut" : "grown", devices);
  }
  return other;
}

std::optional<Finalist> fastest_fit(SearchRequest request) {
  request.finalists = 1;
  request.wants_front = false;
  SearchResult result = search(request);
  if (!result.ranked.empty()) return std::move(result.ranked[0]);
  if (result.solved == 0) return std::nullopt;  // the bound on memory ruled out every layout
  Finalist smallest = smallest_plan(request);
  if (!request.goal.admits(smallest.prediction)) return std::nullopt;
  return smallest;
}

std::optional<SearchRequest> on_round_count(const SearchRequest& request) {
  const auto devices = static_cast<unsigned>(request.cluster.devices);
  if (!request.goal.has_limits() || request.pins.any() || std::has_single_bit(devices))
    return std::nullopt;
  return on_devices(request, static_cast<int>(std::bit_floor(devices)), false);
}

std::optional<Finalist> fastest_fit_on_all_or_round_count(const SearchRequest& request) {
  if (auto best = fastest_fit(request)) return best;
  const std::optional<SearchRequest> fewer = on_round_count(request);
  return fewer ? fastest_fit(*fewer) : std::nullopt;
}

FewestDevices fewest_devices(const SearchRequest& request, bool scales_batch,
                             const Reporter& reporter) {
  const std::vector<int> counts = possible_counts(request.cluster);
  std::set<int> failed;
  const auto fits = [&](int devices) {
    if (failed.contains(devices)) return false;
    if (try_size(on_devices(request, devices, scales_batch), reporter).best) return true;
    failed.insert(devices);
    return false;
  };
  // Doubling shows whether anything fits at all, before every count is tried.
  const Pins& pins = request.pins;
  const std::int64_t pinned = std::int64_t{pins.dp.value_or(1)} * pins.tp.value_or(1) *
                              pins.pp.value_or(1) * pins.cp.value_or(1);
  std::set<int> probes = {request.cluster.devices};
  for (std::int64_t count = pinned; count <= counts.back(); count *= 2) {
    if (std::ranges::binary_search(counts, count)) probes.insert(static_cast<int>(count));
  }
  const auto enough = std::ranges::find_if(probes, fits);
  if (enough == probes.end()) return {std::nullopt, *probes.rbegin()};
  // A count may fit where a larger one does not, as 6 does and 7 not. So bisection would not do.
  const int fewest = *std::ranges::find_if(
      counts, [&](int devices) { return devices == *enough || fits(devices); });
  return {on_devices(request, fewest, scales_batch), *enough};
}

std::vector<SweepPoint> sweep_devices(const SearchRequest& request, const std::vector<int>& counts,
                                      const Reporter& reporter) {
  std::vector<SweepPoint> points;
  points.reserve(counts.size());
  double first_device_s = 0;
  for (const int devices : counts) {
    SweepPoint& point =
        points.emplace_back(try_size(on_devices(request, devices, false), reporter));
    if (!point.best) continue;
    const double device_s = devices * point.best->prediction.step_time_s;
    if (first_device_s == 0) first_device_s = device_s;
    point.efficiency = first_device_s / device_s;
  }
  return points;
}

}  // namespace tp_plan
