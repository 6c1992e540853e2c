#include "commands/plan/questions/sizing.hpp"

#include <algorithm>
#include <set>

#include "commands/plan/outcome.hpp"
#include "commands/plan/request.hpp"
#include "planner/confidence.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

constexpr int kMostDevicesTried = 16384;

/// The devices in a node, or 1 if the cluster has no nodes because one link joins any number.
int node_size(const Cluster& cluster) {
  if (cluster.links.empty()) return 1;
  const int devices = cluster.links[node_level(cluster)].devices;
  return devices == kMaxDevices ? 1 : devices;
}

/// The device counts to try, in ascending order: each count within a node, then whole nodes, and
/// the cluster's own.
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
  request.cluster = (request.has_stated_host ? on_same_hosts : resized)(request.cluster, devices);
  if (scales_batch)
    request.workload.global_batch =
        usual_batch(request.cluster, request.workload.seq_len, request.pins);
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

/// Tries the first N devices of the cluster, for N up to `most`.
FewestDevices fewest_first_devices(const SearchRequest& request, int most, bool scales_batch,
                                   const Reporter& reporter) {
  std::vector<int> counts = possible_counts(request.cluster);
  std::erase_if(counts, [&](int count) { return count > most; });
  std::set<int> failed;
  const auto fits = [&](int devices, bool may_idle) {
    if (failed.contains(devices)) return false;
    SearchRequest sized = on_devices(request, devices, scales_batch);
    sized.may_idle = may_idle && request.may_idle;
    sized.takes_first = true;
    const std::optional<Candidate> best = try_size(sized, reporter).best;
    if (best && !is_near_limit(best->plan, best->prediction)) return true;
    failed.insert(devices);
    return false;
  };
  // Doubling shows whether anything fits at all, before every count is tried.
  std::set<int> probes = {request.cluster.devices};
  for (std::int64_t count = pinned_devices(request.pins); count <= counts.back(); count *= 2) {
    if (std::ranges::binary_search(counts, count)) probes.insert(static_cast<int>(count));
  }
  const auto enough =
      std::ranges::find_if(probes, [&](int devices) { return fits(devices, true); });
  if (enough == probes.end()) return {std::nullopt, *probes.rbegin()};
  // Every smaller count has already failed, so a layout that leaves devices idle cannot fit and is
  // not searched.
  const int fewest = *std::ranges::find_if(
      counts, [&](int devices) { return devices == *enough || fits(devices, false); });
  return {on_devices(request, fewest, scales_batch), *enough};
}

}  // namespace

FewestDevices fewest_devices(const SearchRequest& request, bool scales_batch,
                             const Reporter& reporter) {
  FewestDevices fewest = fewest_first_devices(request, kMaxDevices, scales_batch, reporter);
  for (const std::vector<int>& kind : gpu_kinds(request.cluster)) {
    const SearchRequest alone = on_groups(request, kind);
    const FewestDevices own =
        fewest_first_devices(alone, alone.cluster.devices, scales_batch, reporter);
    if (own.request &&
        (!fewest.request || own.request->cluster.devices < fewest.request->cluster.devices))
      fewest.request = own.request;
  }
  if (fewest.request) fewest.request->unfit_devices = 0;
  return fewest;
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
