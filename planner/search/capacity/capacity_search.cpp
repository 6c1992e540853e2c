#include "planner/search/capacity/capacity_search.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "planner/search/capacity/front.hpp"
#include "planner/search/serving/batches.hpp"

namespace tp_plan {
namespace {

/// What one step of the search may spend on deployments after its first: so many of them, and so
/// many measured requests.
constexpr int kMostTrials = 8;
constexpr std::int64_t kMostWork = 40'000;
constexpr int kRankedOfWay = 3;

/// Whether `one` is better by more than the simulation's noise.
bool is_clearly_better(const Merit& one, Merit other) {
  constexpr double kLeastGain = 0.99;
  other.cost *= kLeastGain;
  if (!one.keeps() && !other.keeps()) {
    other.overload = std::max(1.0, other.overload * kLeastGain);
    other.strain = std::max(1.0, other.strain * kLeastGain);
  }
  return one < other;
}

/// Adds the trial in its place, and keeps only the best of deployments that are alike.
void add_ranked(std::vector<Trial>& ranked, Trial trial) {
  const auto like = std::ranges::find_if(
      ranked, [&](const Trial& other) { return other.arrangement.is_like(trial.arrangement); });
  if (like != ranked.end()) {
    if (!is_clearly_better(trial.merit, like->merit)) return;
    ranked.erase(like);
  }
  ranked.insert(std::ranges::upper_bound(ranked, trial.merit, {}, &Trial::merit), std::move(trial));
}

/// Whether the estimate leaves room for it to beat `best`, whose own estimate was `known`.
bool could_beat(const Estimated& each, const Trial& best, const Merit& known) {
  if (!best.merit.keeps()) return each.hope.keeps() || (each.merit < known && known < best.merit);
  // If the best was underestimated, then so may others be.
  const double scale = known.keeps() ? std::min(1.0, best.merit.cost / known.cost) : 1;
  return each.hope.keeps() && each.hope.cost * scale < best.merit.cost;
}

using EngineMove = std::function<Arrangement(Arrangement)>;

/// The changes to the engines' limits that might pay. Each is repeated for as long as it does.
std::vector<EngineMove> engine_moves(ServerCatalog& catalog, const Trial& best) {
  std::vector<EngineMove> moves;
  if (best.arrangement.prefill == nullptr && best.candidate->binding == Binding::TokenTime)
    moves.emplace_back([&catalog](Arrangement own) {
      own.decode = catalog.retuned(*own.decode, kFineBudget, own.decode->pool.limits.sequences);
      return own;
    });
  for (const double factor : {0.5, 2.0}) {
    moves.emplace_back([&catalog, factor](Arrangement own) {
      const TunedServer*& reader = own.prefill != nullptr ? own.prefill : own.decode;
      const EngineLimits limits = reader->pool.limits;
      reader = catalog.retuned(*reader,
                               std::llround(factor * static_cast<double>(limits.batched_tokens)),
                               limits.sequences);
      return own;
    });
  }
  const auto with_cap = [&catalog](Arrangement own, int sequences) {
    own.decode = catalog.retuned(
        *own.decode, std::max<std::int64_t>(own.decode->pool.limits.batched_tokens, sequences),
        sequences);
    return own;
  };
  const ServingCandidate& candidate = *best.candidate;
  const PoolStats& stats = candidate.prediction.stats.decode;
  if (candidate.binding == Binding::Sequences || stats.sequence_wait_share > 0.02)
    moves.emplace_back(
        [=](Arrangement own) { return with_cap(own, 2 * own.decode->pool.limits.sequences); });
  // A cap that is never reached only takes memory, for its graphs and its recurrent states.
  if (candidate.binding == Binding::Cache &&
      2 * stats.mean_sequences < candidate.plan.decode.limits.sequences)
    moves.emplace_back(
        [=](Arrangement own) { return with_cap(own, own.decode->pool.limits.sequences / 2); });
  // A lower cap trades TTFT for TPOT. Without a limit on TTFT, it would only hide users in a queue.
  const ServingPlan& plan = candidate.plan;
  if (candidate.binding == Binding::TokenTime && !plan.prefill && plan.limits.first_token_s &&
      (plan.limits.percentile || !best.merit.keeps())) {
    const auto busy = static_cast<int>(std::ceil(1.15 * stats.mean_sequences));
    moves.emplace_back([=](Arrangement own) {
      return with_cap(own, std::min(busy, own.decode->pool.limits.sequences * 7 / 8));
    });
  }
  return moves;
}

}  // namespace

std::vector<bool> CapacitySearch::ways() {
  if (request_.disaggregate) return {*request_.disaggregate};
  // An answer of one token leaves a decoding pool nothing to do.
  if (request_.load.output_len == 1 || request_.search.cluster.devices == 1) return {false};
  try {
    catalog_.servers(PoolRole::Prefill);
    catalog_.servers(PoolRole::Decode);
  } catch (const InputError&) {
    return {false};  // the engine cannot pass this model's cache between pools
  }
  return {false, true};
}

void CapacitySearch::tune(Trial& best, const Question& question, std::int64_t most_work) {
  if (request_.was_run()) return;
  std::vector<Arrangement> tried = {best.arrangement};
  for (const EngineMove& move : engine_moves(catalog_, best)) {
    while (trials_.work() < most_work || !request_.search.prune) {
      const Arrangement next = move(best.arrangement);
      if (std::ranges::count(tried, next) > 0 || !next.fits()) break;
      tried.push_back(next);
      std::optional<Trial> trial = trials_.run(next, question, &best);
      if (!trial || !is_clearly_better(trial->merit, best.merit)) break;
      best = *std::move(trial);
    }
  }
}

void CapacitySearch::resplit(Trial& best, const Question& question, int devices) {
  const std::int64_t most_work = trials_.work() + kMostWork;
  for (const int way : {1, -1}) {
    // Splits leave different numbers of devices idle, so the next may lose and the one after win.
    for (int steps = 1; steps <= 2 && trials_.work() < most_work; ++steps) {
      const auto next = next_split(request_, best.arrangement, question.load, devices, way * steps);
      std::optional<Trial> trial = next ? trials_.run(*next, question, &best) : std::nullopt;
      if (!trial || !is_clearly_better(trial->merit, best.merit)) continue;
      best = *std::move(trial);
      steps = 0;
    }
  }
}

void CapacitySearch::trim(Trial& best, const Question& question) {
  constexpr double kSameRate = 1.02;
  while (best.merit.keeps()) {
    const double most_cost = kSameRate * estimate(best.arrangement, question).merit.cost;
    const std::vector<Estimated> smaller =
        list_arrangements(catalog_, question, best.arrangement.devices() - 1, true);
    if (smaller.empty() || smaller.front().merit.cost > most_cost) return;
    std::optional<Trial> trial = trials_.run(smaller.front().arrangement, question);
    if (!trial || best.merit < trial->merit) return;
    best = *std::move(trial);
  }
}

void CapacitySearch::try_promising(std::vector<Estimated>& open, const Question& question,
                                   std::vector<Trial>& ranked) {
  const std::int64_t most_work = trials_.work() + kMostWork;
  for (auto each = open.begin(); each != open.end() && length(ranked) < kRankedOfWay;) {
    const bool is_done = trials_.work() > most_work || !each->hope.keeps();
    if (!ranked.empty() && request_.search.prune && is_done) return;
    const auto is_like = [&](const Trial& other) {
      return other.arrangement.is_like(each->arrangement);
    };
    if (std::ranges::any_of(ranked, is_like)) {
      ++each;
      continue;
    }
    if (std::optional<Trial> trial = trials_.run(each->arrangement, question))
      add_ranked(ranked, *std::move(trial));
    each = open.erase(each);
  }
}

void CapacitySearch::try_challengers(const std::vector<Estimated>& open, const Question& question,
                                     std::vector<Trial>& ranked) {
  const std::int64_t most_work = trials_.work() + kMostWork;
  int tried = 0;
  for (const Estimated& each : open) {
    const Trial best = ranked.front();
    if (request_.search.prune) {
      if (tried == kMostTrials || trials_.work() > most_work) return;
      if (!could_beat(each, best, estimate(best.arrangement, question).merit)) continue;
    }
    ++tried;
    if (std::optional<Trial> trial = trials_.run(each.arrangement, question, &best))
      add_ranked(ranked, *std::move(trial));
  }
}

std::vector<Trial> CapacitySearch::best_of_way(const Question& question, int devices,
                                               bool disaggregates) {
  // Limits on the engine make up for about this much of a lead, and not for a hopeless miss.
  constexpr double kWithinTuning = 1.15;
  constexpr double kHopeless = 3;
  std::vector<Estimated> open = list_arrangements(catalog_, question, devices, disaggregates);
  estimated_ += length(open);
  std::vector<Trial> ranked;
  if (proven_ && proven_->devices() <= devices && (proven_->prefill != nullptr) == disaggregates) {
    if (std::optional<Trial> trial = trials_.run(*proven_, question))
      ranked.push_back(*std::move(trial));
  }
  try_promising(open, question, ranked);
  if (ranked.empty()) return ranked;
  try_challengers(open, question, ranked);
  if (disaggregates && ranked.front().merit.overload < kWithinTuning)
    resplit(ranked.front(), question, devices);
  const Merit lead = ranked.front().merit;
  const std::int64_t most_work = trials_.work() + kMostWork;
  for (Trial& trial : ranked) {
    const double miss = std::max(trial.merit.overload, trial.merit.strain);
    // Neither limit of an engine changes the TPOT of a request that is alone.
    if (question.seeks_rate() && miss > 1 && trial.candidate->binding == Binding::TokenTime)
      continue;
    const bool is_close = trial.merit == lead ||
                          (miss < kWithinTuning && trial.merit.cost < kWithinTuning * lead.cost);
    if (!request_.search.prune || (is_close && miss < kHopeless)) tune(trial, question, most_work);
  }
  if (question.seeks_rate() && disaggregates)
    trim(*std::ranges::min_element(ranked, {}, &Trial::merit), question);
  std::ranges::stable_sort(ranked, {}, [](const Trial& trial) {
    return std::tuple(trial.merit, trial.arrangement.has_pipeline(), trial.arrangement.devices());
  });
  if (length(ranked) > kRankedOfWay) ranked.resize(kRankedOfWay);
  return ranked;
}

ServingCandidate CapacitySearch::roomiest(int devices) {
  const bool disaggregates = ways().front();
  const auto roomiest_of = [&](PoolRole role, int most) -> const TunedServer* {
    const TunedServer* best = nullptr;
    for (const TunedServer* server : catalog_.servers(role)) {
      if (std::int64_t{server->devices()} * least_replicas(request_, *server) > most) continue;
      if (best == nullptr || server->memory.cache_bytes > best->memory.cache_bytes) best = server;
    }
    if (best != nullptr) return best;
    throw InputError(
        fmt::format("no deployment is possible on {}: its {} more", request_.search.cluster.name,
                    disaggregates ? "two pools take" : "servers take"),
        "pin less, or use more devices");
  };
  Arrangement own;
  if (disaggregates) {
    const auto least_of = [&](PoolRole role) {
      const TunedServer& smallest = *catalog_.servers(role).front();
      return smallest.devices() * least_replicas(request_, smallest);
    };
    own.prefill = roomiest_of(PoolRole::Prefill,
                              std::min(devices - least_of(PoolRole::Decode),
                                       std::max(least_of(PoolRole::Prefill), devices / 2)));
    own.prefill_replicas = least_replicas(request_, *own.prefill);
    devices -= own.prefill_replicas * own.prefill->devices();
  }
  own.decode = roomiest_of(disaggregates ? PoolRole::Decode : PoolRole::Both, devices);
  own.replicas = least_replicas(request_, *own.decode);
  if (own.fits())
    throw InputError(
        fmt::format("{} cannot launch this deployment: {}", request_.search.target->label(),
                    trials_.refusal().empty() ? "its servers neither share nor fill whole nodes"
                                              : trials_.refusal()),
        "pin less, or use another --target");
  return trials_.predict(own, {request_.load, request_.limits});
}

std::vector<Trial> CapacitySearch::best_of(const Question& question, int devices,
                                           const std::vector<bool>& ways) {
  std::vector<Trial> all;
  // Separate pools are more to run, so they must gain something to come first.
  const auto add = [&](Trial trial) {
    const auto behind = std::ranges::find_if(
        all, [&](const Trial& other) { return is_clearly_better(trial.merit, other.merit); });
    all.insert(behind, std::move(trial));
  };
  for (const bool disaggregates : ways) {
    for (Trial& trial : best_of_way(question, devices, disaggregates)) add(std::move(trial));
  }
  const Load& load = question.load;
  if (all.empty() || all.front().merit.keeps() || !load.is_open() || load.requests > 0 ||
      question.seeks_rate() || request_.was_run())
    return all;
  // A deployment that is too full shows little of how to tune it. So before the answer is no, the
  // one with the highest rate is tried.
  Question highest = question;
  highest.load.rate = 0;
  const std::vector<Trial> fastest = best_of(highest, devices, ways);
  if (fastest.empty() || !fastest.front().merit.keeps()) return all;
  if (std::optional<Trial> trial = trials_.run(fastest.front().arrangement, question))
    add_ranked(all, *std::move(trial));
  return all;
}

std::vector<ServingCandidate> CapacitySearch::ranked(int devices) {
  const std::vector<Trial> all = best_of({request_.load, request_.limits}, devices, ways());
  if (all.empty()) return {roomiest(devices)};
  std::vector<ServingCandidate> candidates;
  candidates.reserve(all.size());
  for (const Trial& trial : all)
    candidates.push_back(candidates.empty() ? trials_.completed(trial) : *trial.candidate);
  return candidates;
}

bool CapacitySearch::has_hope(int devices) {
  return std::ranges::any_of(ways(), [&](bool disaggregates) {
    return std::ranges::any_of(
        list_arrangements(catalog_, {request_.load, request_.limits}, devices, disaggregates),
        [](const Estimated& each) { return each.hope.keeps(); });
  });
}

std::optional<Trial> CapacitySearch::any_keeping(const Question& question, int devices,
                                                 bool disaggregates) {
  constexpr int kMostTries = 4;
  constexpr double kNearMiss = 1.15;
  const std::int64_t most_work = trials_.work() + kMostWork;
  std::optional<Trial> closest;
  int tries = 0;
  for (const Estimated& each : list_arrangements(catalog_, question, devices, disaggregates)) {
    if (!each.hope.keeps()) continue;
    std::optional<Trial> trial = trials_.run(each.arrangement, question);
    if (!trial) continue;
    if (trial->merit.keeps()) return trial;
    if (!closest || trial->merit < closest->merit) closest = std::move(trial);
    if ((++tries == kMostTries || trials_.work() > most_work) && request_.search.prune) break;
  }
  if (!closest || std::max(closest->merit.overload, closest->merit.strain) > kNearMiss)
    return std::nullopt;
  tune(*closest, question, most_work);
  return closest->merit.keeps() ? closest : std::nullopt;
}

std::optional<int> CapacitySearch::fewest_devices(std::optional<bool> only_way) {
  Question question{request_.load, request_.limits};
  if (question.seeks_rate()) {
    question.load.arrivals = Arrivals::Closed;
    question.load.users = 1;
  }
  const int most = request_.search.cluster.devices;
  std::vector<bool> tried = ways();
  if (only_way) std::erase(tried, !*only_way);
  const auto seems_too_few = [&](int devices) {
    return std::ranges::none_of(tried, [&](bool disaggregates) {
      const auto all = list_arrangements(catalog_, question, devices, disaggregates);
      return !all.empty() && all.front().merit.keeps();
    });
  };
  std::optional<int> fewest;
  const auto note = [&](const Trial& trial) {
    if (!trial.merit.keeps()) return false;
    fewest = trial.arrangement.devices();
    proven_ = trial.arrangement;
    return true;
  };
  const auto is_too_few = [&](int devices) {
    if (fewest && devices >= *fewest) return false;
    return std::ranges::none_of(tried, [&](bool disaggregates) {
      const std::optional<Trial> found = any_keeping(question, devices, disaggregates);
      return found && note(*found);
    });
  };
  const int guess = seems_too_few(most) ? most : largest_passing(1, most, seems_too_few) + 1;
  largest_passing(guess, most, is_too_few);
  // The whole search tries more, and must not find an answer on a device less.
  if (const int less = fewest.value_or(0) - 1; less > 0)
    largest_passing(less, less, [&](int devices) {
      if (devices >= fewest) return false;
      const std::vector<Trial> all = best_of(question, devices, tried);
      return all.empty() || !note(all.front());
    });
  return fewest;
}

std::vector<ServingCandidate> CapacitySearch::fronts(int devices) {
  std::vector<ServingCandidate> all;
  for (const bool disaggregates : ways()) {
    for (ServingCandidate& point : user_front(catalog_, trials_, devices, disaggregates))
      all.push_back(std::move(point));
  }
  return all;
}

}  // namespace tp_plan
