#include "commands/plan/questions/sizing.hpp"

#include <algorithm>
#include <set>
#include <thread>

#include "commands/plan/outcome.hpp"
#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "core/parallel.hpp"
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

struct FirstCount {
  int devices = 0;
  std::optional<SearchResult> search{};
};

/// The first of the counts on which a plan keeps its headroom. With `wanted`, it also makes that
/// search on the count. It can begin while the smaller counts are still being ruled out, which
/// takes longest.
std::optional<FirstCount> first_that_fits(const SearchRequest& request,
                                          const std::vector<int>& counts, bool scales_batch,
                                          const Reporter& reporter,
                                          const SearchRequest* wanted = nullptr) {
  constexpr int kMostAtOnce = 4;  // each search has its own memory
  const Reporter silent;          // a listener is called only on its own thread
  const std::thread::id owner = std::this_thread::get_id();
  const auto own_reporter = [&]() -> const Reporter& {
    return std::this_thread::get_id() == owner ? reporter : silent;
  };
  const auto fits = [&](int index) {
    SearchRequest sized = on_devices(request, counts[index], scales_batch);
    sized.takes_first = true;
    const std::optional<Candidate> best = try_size(sized, own_reporter()).best;
    return best && !is_near_limit(best->plan, best->prediction);
  };
  std::vector<std::optional<SearchResult>> found(counts.size());
  const int first = find_first_in_parallel(length(counts), kMostAtOnce, fits, [&](int index) {
    if (wanted != nullptr)
      found[index] = search(on_devices(*wanted, counts[index], scales_batch), own_reporter());
  });
  if (first == length(counts)) return std::nullopt;
  return FirstCount{counts[first], std::move(found[first])};
}

/// Tries the first N devices of the cluster, for N up to `most`.
FewestDevices fewest_first_devices(const SearchRequest& request, int most, bool scales_batch,
                                   const Reporter& reporter) {
  std::vector<int> counts = possible_counts(request.cluster);
  std::erase_if(counts, [&](int count) { return count > most; });
  // Doubling shows whether anything fits at all, before every count is tried.
  std::set<int> probes = {request.cluster.devices};
  for (std::int64_t count = pinned_devices(request.pins); count <= counts.back(); count *= 2) {
    if (std::ranges::binary_search(counts, count)) probes.insert(static_cast<int>(count));
  }
  const std::optional<FirstCount> enough =
      first_that_fits(request, {probes.begin(), probes.end()}, scales_batch, reporter);
  if (!enough) return {std::nullopt, *probes.rbegin()};
  std::erase_if(counts,
                [&](int count) { return count >= enough->devices || probes.contains(count); });
  // A layout that leaves devices idle would fit on a smaller count, which comes first.
  SearchRequest on_all = request;
  on_all.may_idle = false;
  // With several kinds of GPU, another kind may yet need fewer.
  const SearchRequest* const wanted =
      most == kMaxDevices && request.cluster.groups.empty() ? &request : nullptr;
  FirstCount fewest =
      first_that_fits(on_all, counts, scales_batch, reporter, wanted).value_or(*enough);
  return {on_devices(request, fewest.devices, scales_batch), enough->devices,
          std::move(fewest.search)};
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
        (!fewest.request || own.request->cluster.devices < fewest.request->cluster.devices)) {
      fewest.request = own.request;
      fewest.search.reset();
    }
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
