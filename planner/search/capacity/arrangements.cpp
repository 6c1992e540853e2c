#include "planner/search/capacity/arrangements.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <tuple>

#include "core/arithmetic.hpp"
#include "planner/search/capacity/server_shapes.hpp"
#include "planner/serving/pool_rules.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

// The factors by which an estimate may be worse than the simulation.
constexpr double kFirstTokenMargin = 1.6;
constexpr double kTokenMargin = 1.08;
constexpr double kRateMargin = 1.06;

/// Separate pools repeat a cell of at most so many servers, which is all that is simulated.
constexpr int kMostServersInCell = 16;
constexpr int kSplitsOfPair = 2;

Merit merit_of(const SteadyDeployment& steady, const Question& question,
               const LatencyLimits& limits, double gain) {
  const Load& load = question.load;
  const SteadyState state = question.seeks_rate()
                                ? steady.within(limits, kHighestLoad * steady.most_rate())
                                : steady.under_load();
  Merit merit{.strain = std::max(1.0, strain_of(limits, state.first_token_s, state.token_s)),
              .cost = state.latency_s / gain};
  if (question.seeks_rate()) merit.cost = state.rate > 0 ? 1 / state.rate / gain : INFINITY;
  if (load.is_open() && load.requests == 0)
    merit.overload = std::max(1.0, load.rate / (kHighestLoad * steady.most_rate()) / gain);
  return merit;
}

/// Prefers the plainer of two that are estimated alike.
auto order_of(const Estimated& each) {
  const Arrangement& own = each.arrangement;
  Merit merit = each.merit;
  if (!own.decode->has_usual_limits) merit.cost *= 1.01;
  if (own.has_pipeline()) merit.cost *= 1.01;
  if (own.prefill != nullptr) {
    const int cell =
        (own.replicas + own.prefill_replicas) / std::gcd(own.replicas, own.prefill_replicas);
    merit.cost *= 1 + (0.002 * cell);
  }
  return std::pair(merit, own.devices());
}

/// More replicas than requests at once would be idle.
int useful_replicas(const Load& load) {
  if (load.arrivals == Arrivals::Closed) return load.users;
  return load.requests > 0 ? static_cast<int>(load.requests) : kMaxDevices;
}

/// A launch gives a server whole nodes, or an equal part of one.
bool tiles_nodes(const Arrangement& arrangement, const SearchRequest& request) {
  const int host = host_size(request.cluster);
  const auto tiles = [&](const TunedServer* server) {
    return server == nullptr || host % server->devices() == 0 || server->devices() % host == 0;
  };
  return arrangement.devices() <= host || (tiles(arrangement.decode) && tiles(arrangement.prefill));
}

std::vector<Arrangement> aggregated_arrangements(ServerCatalog& catalog, const Question& question,
                                                 int devices) {
  const ServingRequest& request = catalog.request();
  std::vector<Arrangement> all;
  for (const TunedServer* server : catalog.servers(PoolRole::Both)) {
    const std::optional<int> pinned = pinned_replicas(request, PoolRole::Both, server->shape());
    Arrangement own{server, pinned.value_or(std::min(devices / server->devices(),
                                                     useful_replicas(question.load)))};
    if (!pinned && !tiles_nodes(own, request.search))
      own.replicas = host_size(request.search.cluster) / server->devices();
    while (!pinned &&
           !fit_in_domains(request.search.cluster, devices, {server->devices(), own.replicas}))
      --own.replicas;
    if (server->curve && own.replicas > 0 && own.devices() <= devices &&
        tiles_nodes(own, request.search))
      all.push_back(own);
  }
  return all;
}

/// Of each size, the server with the most capacity within the limits, and the quickest.
std::vector<const TunedServer*> pool_servers(ServerCatalog& catalog, PoolRole role,
                                             const Question& question, int devices) {
  struct Rated {
    const TunedServer* server;
    double rate;
    double tight_rate;  // within half of the limit
    double idle_s;
  };
  const bool reads = role == PoolRole::Prefill;
  const auto limit_s = reads ? question.limits.first_token_s : question.limits.token_s;
  std::map<int, std::vector<Rated>> by_size;
  for (const TunedServer* server : catalog.servers(role)) {
    if (!server->curve || server->devices() >= devices) continue;
    const SteadyDeployment alone({&*server->curve, 1}, {}, question.load,
                                 question.limits.percentile);
    const auto rate_within = [&](double share) {
      LatencyLimits own;
      if (limit_s) (reads ? own.first_token_s : own.token_s) = share * *limit_s;
      return alone.within(own, kHighestLoad * alone.most_rate()).rate *
             (server->has_usual_limits ? 1.01 : 1);
    };
    // The hand-over and the other pool take their part of the TTFT.
    const double rate = rate_within(1);
    by_size[server->devices()].push_back(
        {server, rate, reads ? rate_within(0.5) : rate, alone.at_rate(0).latency_s});
  }
  std::vector<const TunedServer*> chosen;
  for (const auto& [size, rated] : by_size) {
    const TunedServer* const fullest = std::ranges::max(rated, {}, &Rated::rate).server;
    const TunedServer* const safest = std::ranges::max(rated, {}, &Rated::tight_rate).server;
    const TunedServer* const quickest = std::ranges::min(rated, {}, &Rated::idle_s).server;
    for (const Rated& each : rated) {
      if (each.server == fullest || each.server == safest || each.server == quickest ||
          !catalog.request().search.prune)
        chosen.push_back(each.server);
    }
  }
  return chosen;
}

/// The replicas of the two pools, as prefill and decode, that leave no room for another cell.
std::set<std::pair<int, int>> pool_splits(const ServingRequest& request, const TunedServer& prefill,
                                          const TunedServer& decode, int devices, int useful) {
  const auto most_beside = [&](const TunedServer& own, const TunedServer& other, int others) {
    const std::int64_t left = devices - (std::int64_t{others} * other.devices());
    auto count = static_cast<int>(std::min<std::int64_t>(left / own.devices(), useful));
    while (count > 0 && !fit_in_domains(request.search.cluster, devices, {own.devices(), count},
                                        {other.devices(), others}))
      --count;
    return count;
  };
  const std::optional<int> readers = request.prefill.replicas;
  const std::optional<int> decoders = request.decode.replicas;
  if (readers) return {{*readers, decoders.value_or(most_beside(decode, prefill, *readers))}};
  if (decoders) return {{most_beside(prefill, decode, *decoders), *decoders}};
  std::set<std::pair<int, int>> splits;
  for (int first = 1; first < kMostServersInCell; ++first) {
    for (int second = 1; first + second <= kMostServersInCell; ++second) {
      int cells = std::min(devices / ((first * prefill.devices()) + (second * decode.devices())),
                           useful / std::max(first, second));
      while (cells > 0 &&
             !fit_in_domains(request.search.cluster, devices, {prefill.devices(), cells * first},
                             {decode.devices(), cells * second}))
        --cells;
      if (cells > 0) splits.emplace(cells * first, cells * second);
    }
  }
  // From the most prefill servers down, a split must have more decoding servers than all before.
  std::set<std::pair<int, int>> undominated;
  int most = 0;
  for (const auto& split : std::views::reverse(splits)) {
    if (split.second > most) undominated.insert(split);
    most = std::max(most, split.second);
  }
  return undominated;
}

std::vector<Estimated> pair_estimates(const ServingRequest& request, const TunedServer& prefill,
                                      const TunedServer& decode, const Question& question,
                                      int devices) {
  std::vector<Estimated> all;
  // A pair that is pinned goes on to its trial, which gives the reason for a refusal.
  const bool is_pinned = request.prefill.tp && request.decode.tp;
  if (!is_pinned && !transfer_obstacle(prefill.pool.server, decode.pool.server).empty()) return all;
  for (const auto& [readers, decoders] :
       pool_splits(request, prefill, decode, devices, useful_replicas(question.load))) {
    const Arrangement own{&decode, decoders, &prefill, readers};
    const double needed = (static_cast<double>(readers) * prefill.devices()) +
                          (static_cast<double>(decoders) * decode.devices());
    if (readers < 1 || decoders < 1 || needed > devices || !tiles_nodes(own, request.search))
      continue;
    const Merit merit = merit_of(own.steady(question.load, question.limits.percentile), question,
                                 question.limits, 1);
    all.push_back({own, merit, merit});
  }
  std::ranges::stable_sort(all, {}, order_of);
  if (request.search.prune && length(all) > kSplitsOfPair) all.resize(kSplitsOfPair);
  for (Estimated& each : all) each = estimate(each.arrangement, question);
  return all;
}

}  // namespace

SteadyDeployment Arrangement::steady(const Load& load, std::optional<double> percentile) const {
  return {{&decode->curve.value(), replicas},
          {prefill != nullptr ? &prefill->curve.value() : nullptr, prefill_replicas},
          load,
          percentile};
}

bool Arrangement::is_like(const Arrangement& other) const {
  const auto costs = [](const TunedServer* server) {
    return server != nullptr ? server->costs : nullptr;
  };
  return decode->costs == other.decode->costs && costs(prefill) == costs(other.prefill);
}

Estimated estimate(const Arrangement& arrangement, const Question& question) {
  const SteadyDeployment steady = arrangement.steady(question.load, question.limits.percentile);
  LatencyLimits loose = question.limits;
  if (loose.first_token_s) *loose.first_token_s *= kFirstTokenMargin;
  if (loose.token_s) *loose.token_s *= kTokenMargin;
  return {arrangement, merit_of(steady, question, question.limits, 1),
          merit_of(steady, question, loose, kRateMargin)};
}

std::vector<Estimated> list_arrangements(ServerCatalog& catalog, const Question& question,
                                         int devices, bool disaggregates) {
  std::vector<Estimated> all;
  if (disaggregates) {
    const auto decoders = pool_servers(catalog, PoolRole::Decode, question, devices);
    for (const TunedServer* prefill : pool_servers(catalog, PoolRole::Prefill, question, devices)) {
      for (const TunedServer* decode : decoders) {
        const auto own = pair_estimates(catalog.request(), *prefill, *decode, question, devices);
        all.insert(all.end(), own.begin(), own.end());
      }
    }
  } else {
    for (const Arrangement& each : aggregated_arrangements(catalog, question, devices))
      all.push_back(estimate(each, question));
  }
  std::ranges::stable_sort(all, {}, order_of);
  return all;
}

std::optional<Arrangement> next_split(const ServingRequest& request, Arrangement arrangement,
                                      const Load& load, int devices, int steps) {
  const auto splits = pool_splits(request, *arrangement.prefill, *arrangement.decode, devices,
                                  useful_replicas(load));
  const auto own = splits.find({arrangement.prefill_replicas, arrangement.replicas});
  const std::ptrdiff_t place = std::distance(splits.begin(), own) + steps;
  if (own == splits.end() || place < 0 || place >= std::ssize(splits)) return std::nullopt;
  std::tie(arrangement.prefill_replicas, arrangement.replicas) = *std::next(splits.begin(), place);
  return tiles_nodes(arrangement, request.search) ? std::optional(arrangement) : std::nullopt;
}

int least_replicas(const ServingRequest& request, const TunedServer& server) {
  return pinned_replicas(request, server.role, server.shape()).value_or(1);
}

}  // namespace tp_plan
