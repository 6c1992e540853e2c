#include "commands/plan/load/outcome.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <tuple>

#include "commands/plan/load/request.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "planner/search/pin_checks.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/serving/batches.hpp"

namespace tp_plan {
namespace {

constexpr int kMostDevicesForLoad = 16384;
/// Servers that the named cluster is too small for are tried up to this size.
constexpr int kLargestUsualServer = 64;

/// Gives each server the batch that it has on average, which `run` then measures. There, all
/// sequences reach their full length together, and must still fit.
void set_usual_batches(ServingCandidate& candidate) {
  const auto set = [](Pool& pool, const PoolStats& stats, const BlockPool& cache) {
    constexpr double kUsableCache = 0.75;
    const Layout& layout = pool.server.layout;
    const double room = kUsableCache * static_cast<double>(cache.blocks) /
                        static_cast<double>(std::max<std::int64_t>(
                            1, cache.blocks_for(pool.server.workload.seq_len)));
    const int sequences =
        std::max(1, static_cast<int>(std::lround(std::min(stats.mean_sequences, room))));
    pool.server = with_batch(pool.server, std::min(kMaxGlobalBatch, sequences * layout.dp), {});
  };
  auto& [plan, prediction, binding] = candidate;
  set(plan.decode, prediction.stats.decode, prediction.memory.cache);
  if (plan.prefill && prediction.prefill_memory)
    set(*plan.prefill, prediction.stats.prefill, prediction.prefill_memory->cache);
}

LoadOutcome outcome_on(CapacitySearch& search, const ServingRequest& request, int devices,
                       const LoadAim& aim) {
  LoadOutcome outcome{.seeks_rate = request.seeks_rate(), .devices = devices};
  for (ServingCandidate& each : search.ranked(devices)) {
    each.plan.cluster = on_same_hosts(request.search.cluster, devices);
    const auto is_of_its_way = [&](const ServingCandidate& other) {
      return other.plan.prefill.has_value() == each.plan.prefill.has_value();
    };
    if (outcome.ranked.empty() || each.keeps()) {
      outcome.ranked.push_back(std::move(each));
    } else if (!outcome.other_way && std::ranges::none_of(outcome.ranked, is_of_its_way)) {
      outcome.other_way = std::move(each);
    }
  }
  set_usual_batches(outcome.ranked.front());
  if (aim.wants_front && outcome.is_yes()) outcome.front = search.fronts(devices);
  outcome.shapes = search.shapes();
  outcome.estimated = search.estimated();
  outcome.simulated = search.simulated();
  return outcome;
}

/// Nothing if no count up to the cluster's is enough.
std::optional<LoadOutcome> on_fewest(const ServingRequest& request, const LoadAim& aim) {
  CapacitySearch search(request);
  const std::optional<int> fewest = search.fewest_devices();
  if (!fewest) return std::nullopt;
  LoadOutcome outcome = outcome_on(search, request, *fewest, aim);
  if (aim.wants_closest && !request.seeks_rate())
    outcome.fewest_of_other_way = search.fewest_devices(!outcome.headline().plan.prefill);
  return outcome;
}

/// Less is better.
auto standing(const LoadOutcome& outcome) {
  const ServingCandidate& best = outcome.headline();
  const LoadStats& stats = best.prediction.stats;
  const bool counts_rate = outcome.seeks_rate || best.prediction.is_overloaded;
  return std::tuple(!best.prediction.fits, !best.keeps(), best.prediction.is_overloaded,
                    std::max(1.0, best.prediction.is_overloaded ? 0 : best.strain()),
                    outcome.asks_fewest ? outcome.devices : 0,
                    counts_rate ? -stats.requests_per_s : stats.mean_latency_s);
}

}  // namespace

LoadOutcome find_deployment(ServingRequest request, const LoadAim& aim) {
  const Cluster named = request.search.cluster;
  std::optional<LoadOutcome> outcome;
  int most = named.devices;
  if (aim.wants_fewest) {
    ServingRequest grown = request;
    // More ranks on one host would only share the same memory.
    if (aim.may_grow && named.host_cores == 0)
      most = std::max(most, std::min(largest_size(named), kMostDevicesForLoad));
    grown.search.cluster = on_same_hosts(named, most);
    // Servers that are larger than the named cluster take longer to search, and are seldom needed.
    for (const int largest : {named.devices, std::min(most, kLargestUsualServer)}) {
      if (outcome || (largest <= named.devices && grown.most_server_devices == named.devices))
        break;
      grown.most_server_devices = largest;
      outcome = on_fewest(grown, aim);
    }
  }
  if (!outcome && aim.wants_fewest && !aim.wants_closest) return {};
  if (!outcome) {
    check_enough_devices(named.devices, request.search.pins);
    CapacitySearch search(request);
    if (!aim.wants_closest && !search.has_hope(named.devices)) return {};
    outcome = outcome_on(search, request, named.devices, aim);
  }
  outcome->asks_fewest = aim.wants_fewest;
  outcome->most_devices = most;
  return *std::move(outcome);
}

LoadOutcome find_deployment(const PlanOptions& options, const Cluster& cluster, LoadAim aim,
                            const Reporter& reporter) {
  if (cluster.groups.empty())
    return find_deployment(make_serving_request(options, cluster, reporter), aim);
  aim.may_grow = false;
  aim.wants_closest = true;
  std::vector<LoadOutcome> outcomes;
  std::exception_ptr refusal;
  for (const std::vector<int>& kind : gpu_kinds(cluster)) {
    const Cluster part = of_groups(cluster, kind);
    reporter.progress("planning on " + part.name);
    try {
      outcomes.push_back(find_deployment(make_serving_request(options, part, reporter), aim));
    } catch (const InputError& error) {
      reporter.note(fmt::format("{} cannot take this job: {}", part.name, problem_of(error)));
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (outcomes.empty()) std::rethrow_exception(refusal);
  std::ranges::stable_sort(outcomes, {}, standing);
  LoadOutcome& best = outcomes.front();
  if (!aim.wants_fewest) best.devices = cluster.devices;
  for (int index = 1; index < length(outcomes); ++index) {
    if (outcomes[index].is_yes()) best.other_kinds.push_back(outcomes[index].headline());
  }
  return std::move(best);
}

std::vector<LoadSweepPoint> sweep_deployments(const PlanOptions& options, const Cluster& cluster,
                                              const std::vector<int>& counts,
                                              const Reporter& reporter) {
  std::vector<LoadSweepPoint> points;
  for (const int devices : counts) {
    LoadSweepPoint& point = points.emplace_back(LoadSweepPoint{devices});
    const Cluster sized = resized(cluster, devices);
    reporter.progress("planning on " + sized.name);
    try {
      point.best = find_deployment(options, sized).headline();
      point.obstacle = shortfall_of(*point.best);
    } catch (const InputError& error) {  // the pins do not suit this count
      point.obstacle = problem_of(error);
    }
  }
  return points;
}

std::string shortfall_of(const ServingCandidate& candidate) {
  if (!candidate.prediction.fits) return "nothing fits";
  if (candidate.prediction.is_overloaded)
    return fmt::format("overloaded beyond {:.3g} requests a second",
                       candidate.prediction.stats.requests_per_s);
  if (candidate.fullness() > kHighestLoad) return "the load is too near saturation";
  return candidate.keeps() ? "" : "nothing keeps the limits";
}

}  // namespace tp_plan
