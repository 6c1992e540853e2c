#include "planner/search/capacity/trials.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "cost/error_range.hpp"
#include "planner/search/serving/batches.hpp"

namespace tp_plan {
namespace {

constexpr int kRatesInDecade = 128;
/// A deployment that misses the limits this far below its estimated saturation misses them at any
/// rate.
constexpr int kLowestRateSteps = 3 * kRatesInDecade;

/// A rate of the grid. It has three digits, so that it is the same when it is typed back.
double grid_rate(int step) {
  const double exact = std::pow(10.0, static_cast<double>(step) / kRatesInDecade);
  const double decimals = 2 - std::floor(static_cast<double>(step) / kRatesInDecade);
  const double unit = std::round(std::pow(10.0, std::abs(decimals)));
  return decimals > 0 ? std::round(exact * unit) / unit : std::round(exact / unit) * unit;
}

/// The highest step whose rate is at most this.
int grid_step(double rate) {
  auto step = static_cast<int>(std::floor(kRatesInDecade * std::log10(rate))) + 1;
  while (grid_rate(step) > rate) --step;
  return step;
}

PricedPool priced(const Pool& pool, const TunedServer& server) {
  return {pool, *server.costs, server.memory};
}

std::optional<PricedPool> priced_prefill(const ServingPlan& plan, const Arrangement& arrangement) {
  if (!plan.prefill) return std::nullopt;
  return priced(*plan.prefill, *arrangement.prefill);
}

/// What requests have to wait for, if so many of them do.
std::optional<Binding> queue_of(const ServingCandidate& candidate, double share) {
  const PoolStats& stats = candidate.prediction.stats.decode;
  const double cache = std::max(stats.cache_wait_share, stats.preemptions);
  if (std::max(cache, stats.sequence_wait_share) < share) return std::nullopt;
  return cache >= stats.sequence_wait_share ? Binding::Cache : Binding::Sequences;
}

/// What a deployment that is full has run out of.
Binding resource_of(const ServingCandidate& candidate, const Arrangement& arrangement) {
  constexpr double kFull = 0.9;
  const Load& load = candidate.plan.load;
  const PoolStats& stats = candidate.prediction.stats.decode;
  if (arrangement.prefill != nullptr &&
      arrangement.steady(load, {}).most_rate() <
          arrangement.replicas * arrangement.decode->curve.value().most_rate())
    return Binding::Prefill;
  if (const auto queue = queue_of(candidate, 0.02)) return *queue;
  const double of_cap = stats.mean_sequences / candidate.plan.decode.limits.sequences;
  // The last few percent of the rate bring many more sequences, which must have room.
  if (std::max(stats.peak_cache_share, of_cap) < kFull / 2) return Binding::Throughput;
  return stats.peak_cache_share >= of_cap ? Binding::Cache : Binding::Sequences;
}

/// The limit that is closest, or that is missed by the most. A first token that is late because of
/// a queue is put down to that queue.
std::optional<Binding> limit_of(const ServingCandidate& candidate) {
  const LatencyLimits& limits = candidate.plan.limits;
  const LoadStats& stats = candidate.prediction.stats;
  const double first = strain_of(limits, stats.first_token.at(limits.percentile), 0);
  const double later = strain_of(limits, 0, stats.token.at(limits.percentile));
  if (later > first) return Binding::TokenTime;
  const auto queue = queue_of(candidate, 0.1);
  if (queue && !candidate.plan.prefill) return queue;
  return first > 0 ? std::optional(Binding::FirstToken) : queue;
}

/// Whether the estimate shows that the rate is below saturation, which then need not be simulated.
bool is_far_from_full(const Arrangement& arrangement, const Load& load, double rate) {
  constexpr double kLightLoad = 0.25;
  return rate < kLightLoad * arrangement.steady(load, {}).most_rate();
}

/// Many of a pipeline's steps are simulated one by one.
std::int64_t work_of(const ServingCandidate& candidate) {
  return std::int64_t{length(candidate.prediction.stats.first_token.seconds)} *
         candidate.plan.decode.server.layout.pp;
}

/// Whether the TTFT leaps just beyond the percentile that is limited. That is a queue which forms
/// in rare bursts, and other arrivals would bring it below that percentile.
bool is_at_brink(const ServingCandidate& candidate) {
  constexpr double kSmoothRise = 1.5;
  const auto& [first_token_s, token_s, percentile] = candidate.plan.limits;
  return percentile && first_token_s &&
         candidate.prediction.stats.first_token.at(100 - ((100 - *percentile) / 4)) >
             kSmoothRise * *first_token_s &&
         queue_of(candidate, (100 - *percentile) / 400);
}

Merit measured_merit(const ServingCandidate& candidate) {
  const ServingPrediction& prediction = candidate.prediction;
  Merit merit{.strain = std::max(1.0, candidate.strain()), .cost = prediction.stats.mean_latency_s};
  merit.overload = std::max(1.0, candidate.fullness() / kHighestLoad);
  return merit;
}

/// The rate at which the estimate reaches the limits, once it is scaled to agree with `known`.
double guessed_rate(const Arrangement& arrangement, const Question& question, double saturated,
                    const ServingCandidate* known) {
  LatencyLimits limits = question.limits;
  const SteadyDeployment steady = arrangement.steady(question.load, limits.percentile);
  const double scale = saturated / steady.most_rate();
  if (known != nullptr) {
    const SteadyState state = steady.at_rate(known->plan.load.rate / scale);
    const LoadStats& stats = known->prediction.stats;
    if (limits.first_token_s)
      *limits.first_token_s *= state.first_token_s / stats.first_token.at(limits.percentile);
    if (limits.token_s && state.token_s > 0 && stats.token.mean_s > 0)
      *limits.token_s *= state.token_s / stats.token.at(limits.percentile);
  }
  return scale * steady.within(limits, kHighestLoad * steady.most_rate()).rate;
}

}  // namespace

double ServingCandidate::strain() const {
  const LatencyLimits& limits = plan.limits;
  return strain_of(limits, prediction.stats.first_token.at(limits.percentile),
                   prediction.stats.token.at(limits.percentile));
}

ServingPlan Trials::plan_of(const Arrangement& arrangement, const Question& question) const {
  ServingPlan plan{.decode = arrangement.decode->pool,
                   .cluster = request_.search.cluster,
                   .load = question.load,
                   .speculation = request_.speculation,
                   .limits = question.limits};
  plan.decode.replicas = arrangement.replicas;
  if (arrangement.prefill != nullptr) {
    plan.prefill = arrangement.prefill->pool;
    plan.prefill->replicas = arrangement.prefill_replicas;
  }
  return plan;
}

double Trials::saturation(const Arrangement& arrangement) {
  const auto known =
      std::ranges::find(saturations_, arrangement, &std::pair<Arrangement, double>::first);
  if (known != saturations_.end()) return known->second;
  const ServingPlan plan = plan_of(arrangement, {request_.load});
  const ServingSystem system =
      serving_system(priced(plan.decode, *arrangement.decode), priced_prefill(plan, arrangement),
                     plan.cluster, plan.speculation);
  work_ += std::llround(arrangement.decode->curve.value().most_sequences()) * arrangement.replicas /
           std::gcd(arrangement.replicas, arrangement.prefill_replicas);
  return saturations_.emplace_back(arrangement, saturated_rate(system, plan.load)).second;
}

ServingCandidate Trials::predict(const Arrangement& arrangement, const Question& question) {
  check_interrupt();
  ServingCandidate candidate{plan_of(arrangement, question), {}};
  const ServingPlan& plan = candidate.plan;
  if (!arrangement.fits()) {
    candidate.prediction.memory = arrangement.decode->memory;
    if (arrangement.prefill != nullptr)
      candidate.prediction.prefill_memory = arrangement.prefill->memory;
    return candidate;
  }
  const bool is_light = is_far_from_full(arrangement, plan.load, plan.load.rate);
  std::optional<double> saturated;
  if (plan.load.is_open() && plan.load.requests == 0)
    saturated = is_light ? INFINITY : saturation(arrangement);
  const auto simulate = [&](std::int64_t least_measured) {
    candidate.prediction =
        predict_load(priced(plan.decode, *arrangement.decode), priced_prefill(plan, arrangement),
                     plan.cluster, plan.load, plan.speculation, saturated, least_measured);
    ++simulated_;
  };
  simulate(0);
  work_ += work_of(candidate);
  const std::int64_t for_tail = saturated ? requests_for_tail(plan.limits) : 0;
  if (for_tail > length(candidate.prediction.stats.first_token.seconds) && candidate.keeps())
    simulate(for_tail);
  if (is_light) candidate.prediction.saturated_rate.reset();
  candidate.binding = candidate.fullness() > kHighestLoad ? resource_of(candidate, arrangement)
                                                          : limit_of(candidate);
  return candidate;
}

std::optional<Trial> Trials::at_highest_rate(const Arrangement& arrangement, Question question,
                                             const Trial* rival) {
  constexpr int kGuesses = 3;
  const SteadyDeployment steady = arrangement.steady(question.load, question.limits.percentile);
  const int bottom = grid_step(steady.most_rate()) - kLowestRateSteps;
  // The steps up to `passing` keep the limits, and those from `failing` on do not.
  int passing = bottom - 1;
  int failing = bottom + (2 * kLowestRateSteps);
  std::shared_ptr<ServingCandidate> kept;
  std::shared_ptr<ServingCandidate> missed;
  const ServingCandidate* last = nullptr;
  const auto keeps_at = [&](int step) {
    if (step <= passing || step >= failing) return step <= passing;
    question.load.rate = grid_rate(step);
    if (!is_far_from_full(arrangement, question.load, question.load.rate) &&
        question.load.rate / saturation(arrangement) > kHighestLoad) {
      failing = step;
      return false;
    }
    auto candidate = std::make_shared<ServingCandidate>(predict(arrangement, question));
    last = candidate.get();
    const bool keeps = candidate->keeps() && !is_at_brink(*candidate);
    (keeps ? passing : failing) = step;
    (keeps ? kept : missed) = std::move(candidate);
    return keeps;
  };
  const auto miss = [&] {
    return Trial{
        arrangement, missed, {.strain = std::max(1 + 1e-9, missed->strain()), .cost = INFINITY}};
  };
  if (rival != nullptr && rival->merit.keeps() &&
      !keeps_at(std::max(bottom, grid_step(rival->candidate->plan.load.rate) + 1)))
    return std::nullopt;
  if (!kept && steady.within(question.limits, steady.most_rate() / 2).rate == 0 &&
      !keeps_at(bottom))
    return miss();
  const double saturated = saturation(arrangement);
  failing = std::min(failing, std::max({bottom, passing, grid_step(kHighestLoad * saturated)}) + 1);
  int guess = failing - 1;
  for (int round = 0; round < kGuesses && failing - passing > 1; ++round) {
    const double rate = guessed_rate(arrangement, question, saturated, last);
    guess = std::clamp(rate > 0 ? grid_step(rate) : bottom, passing + 1, failing - 1);
    keeps_at(guess);
  }
  largest_passing(guess - bottom + 1, 2 * kLowestRateSteps,
                  [&](int count) { return keeps_at(bottom + count - 1); });
  if (!kept) return miss();
  kept->binding = missed ? limit_of(*missed) : resource_of(*kept, arrangement);
  // The rate is now itself a prediction.
  kept->prediction.ranges.throughput =
      error_range(arrangement.decode->costs->platform(), JobKind::Throughput).time;
  return Trial{arrangement, kept, {.cost = 1 / kept->plan.load.rate}};
}

ServingCandidate Trials::completed(const Trial& trial) {
  ServingCandidate candidate = *trial.candidate;
  if (candidate.plan.load.is_open() && candidate.plan.load.requests == 0)
    candidate.prediction.saturated_rate = saturation(trial.arrangement);
  return candidate;
}

std::optional<Trial> Trials::run(const Arrangement& arrangement, const Question& question,
                                 const Trial* rival) {
  if (std::string obstacle = deployment_obstacle(plan_of(arrangement, question));
      !obstacle.empty() && !request_.was_run()) {
    if (refusal_.empty()) refusal_ = std::move(obstacle);
    return std::nullopt;
  }
  if (question.seeks_rate()) return at_highest_rate(arrangement, question, rival);
  auto candidate = std::make_shared<const ServingCandidate>(predict(arrangement, question));
  return Trial{arrangement, candidate, measured_merit(*candidate)};
}

}  // namespace tp_plan
