#include "planner/search/capacity/steady_state.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// The mean iteration of one server under a load.
class MeanIteration {
 public:
  MeanIteration(const ServerPool& server, const Load& load, const Speculation& speculation)
      : server_(server),
        cached_(std::min(
            load.input_len - 1,
            static_cast<std::int64_t>(load.shared_prefix * static_cast<double>(load.input_len)))),
        context_(static_cast<double>(load.input_len) + (static_cast<double>(load.output_len) / 2)),
        prompt(static_cast<double>(load.input_len - cached_)),
        budget(static_cast<double>(server.rules.batched_tokens)),
        steps(std::max(1.0,
                       static_cast<double>(load.output_len - 1) / speculation.tokens_per_step())) {}

  /// Each rank decodes so many sequences, and the first `reading` ranks read so many tokens.
  [[nodiscard]] IterationTime time(int decoding, double tokens = 0, int reading = 1) const {
    const auto prompts = static_cast<std::int64_t>(std::max(1.0, std::round(tokens / prompt)));
    // The chunks of a long prompt find half of the others in the cache.
    const PromptChunk chunk{.cached = cached_ + std::llround(std::max(0.0, prompt - tokens) / 2),
                            .tokens = std::max(1LL, std::llround(tokens) / prompts),
                            .is_last = true};
    std::vector<ScheduledBatch> batches(server_.attention_ranks, {decoding, context_});
    for (int rank = 0; rank < reading && tokens > 0; ++rank)
      batches[rank].chunks.assign(prompts, chunk);
    return server_.prices->time(batches);
  }

  /// The time until the same sequences take their next step, as a pipeline's batches take turns.
  [[nodiscard]] double round_s(IterationTime time, int sequences) const {
    return std::max(time.seconds, std::min(sequences, server_.stages) * time.period_s);
  }

  /// The time of one prompt that is read in chunks beside these sequences.
  [[nodiscard]] double prompt_s(int decoding) const {
    const double chunks = std::ceil(prompt / budget);
    const IterationTime each = time(server_.rules.mixes ? decoding : 0, prompt / chunks);
    return each.seconds + ((chunks - 1) * each.period_s);
  }

  /// The mean time of a step of so many sequences on each rank, while others' prompts are read.
  [[nodiscard]] double step_s(int sequences, double others, bool reads) const {
    const auto lane = static_cast<int>(ceil_div(sequences, server_.stages));
    const double plain_s = round_s(time(lane), sequences);
    const double tokens = others * prompt / steps / server_.stages;
    if (!reads || tokens == 0) return plain_s;
    const double chunk = std::min(budget, std::max(tokens, prompt / std::ceil(prompt / budget)));
    const double own = std::min(1.0, tokens / chunk);
    // Ranks keep in step, so a prompt on any of them holds up all.
    const double any = 1 - std::pow(1 - own, server_.attention_ranks);
    const auto reading = static_cast<int>(std::lround(own * server_.attention_ranks / any));
    if (server_.rules.mixes)
      return std::lerp(plain_s, round_s(time(lane, chunk, reading), server_.stages), any);
    return plain_s +
           (any * std::max(1.0, tokens / chunk) * round_s(time(0, chunk, reading), server_.stages));
  }

  /// The sequences of one rank, as far as its cap, its cache and its budget allow.
  [[nodiscard]] int most_sequences(const Load& load, bool reads) const {
    const BlockPool& cache = server_.cache;
    const double grown = static_cast<double>(load.output_len) *
                         (0.5 + (std::min(1.0, server_.rules.reserved_share) / 2));
    const std::int64_t blocks = cache.blocks_for(std::llround(prompt + grown));
    const std::int64_t held = cache.blocks / std::max<std::int64_t>(1, blocks);
    auto most = static_cast<double>(std::min<std::int64_t>(server_.rules.sequences, held));
    if (reads && server_.rules.mixes)
      most = std::min(most, std::ceil(server_.stages * budget / (1 + (prompt / steps))));
    return static_cast<int>(std::max(1.0, most));
  }

 private:
  const ServerPool& server_;
  std::int64_t cached_;
  double context_;

 public:
  const double prompt;  // the tokens that are read of one
  const double budget;
  const double steps;  // that an answer takes
};

/// The squared coefficient of variation of the lengths.
double length_variation(const Load& load) {
  return load.trace ? 1 : load.length_spread * load.length_spread / 3;
}

/// A queue's mean wait over that of random arrivals and fixed lengths, after Kingman.
double wait_factor(const Load& load, int replicas) {
  constexpr double kOfSteadyArrivals = 0.05;
  const bool is_random = load.arrivals == Arrivals::Poisson || load.trace != nullptr;
  // A router that deals requests out in turn evens their gaps out.
  return (is_random ? 1.0 / replicas : kOfSteadyArrivals) + length_variation(load);
}

/// The highest value in [0, most] of which `holds` is true, if it is true of all lower ones.
template <class Holds>
double highest_holding(double most, const Holds& holds) {
  constexpr int kHalvings = 12;
  if (holds(most)) return most;
  double low = most;
  for (int tries = 0; !holds(low /= 4); ++tries) {
    if (tries == kHalvings) return 0;
  }
  double high = 4 * low;
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double middle = (low + high) / 2;
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

constexpr double kNearlyFull = 0.995;

}  // namespace

LoadCurve::LoadCurve(const ServingSystem& system, PoolRole role, const Load& load) {
  const ServerPool& server = system.decode;
  const MeanIteration mean(server, load, system.speculation);
  const double front_end_s =
      system.request_host_s + (static_cast<double>(load.input_len) * system.prompt_token_delay_s);
  if (role != PoolRole::Decode && front_end_s > 0) front_end_rate_ = 1 / front_end_s;
  const int ranks = server.attention_ranks;
  const bool reads = role != PoolRole::Decode;
  const double full = std::min(mean.budget, mean.prompt * server.rules.sequences);
  if (reads) prompt_work_s_ = mean.time(0, full, ranks).period_s * mean.prompt / full / ranks;
  if (role == PoolRole::Prefill) {
    const double alone_s = mean.prompt_s(0);
    // A prompt that finds the server busy waits for the rest of an iteration, and then shares one.
    const double shared_s = std::max(alone_s, mean.time(0, full, ranks).seconds);
    const double busy_rate = std::min(0.5 / prompt_work_s_, 1 / alone_s);
    points_ = {{0, alone_s, 0},
               {busy_rate, 1.25 * alone_s, 0},
               {1 / prompt_work_s_, alone_s + (shared_s / 2), 0}};
    return;
  }
  const int most = mean.most_sequences(load, reads);
  slots_ = static_cast<double>(most) * ranks;
  const double tokens_of_step = static_cast<double>(load.output_len - 1) / mean.steps;
  const auto add = [&](int sequences, double others) {
    const double step_s = mean.step_s(sequences, others, reads);
    const double prompt_s = reads ? mean.prompt_s(static_cast<int>(others) / server.stages) : 0;
    const double ahead_s = others == 0 ? 0 : step_s * (server.rules.looks_ahead ? 1.5 : 0.5);
    const double rate = ranks * others / ((mean.steps * step_s) + (sequences == 1 ? prompt_s : 0));
    if (points_.empty() || rate > points_.back().rate)
      points_.push_back(
          {rate, reads ? prompt_s + ahead_s : 0, tokens_of_step > 0 ? step_s / tokens_of_step : 0});
  };
  add(1, 0);
  for (int sequences = 4; sequences < most; sequences *= sequences < 64 ? 4 : 2)
    add(sequences, sequences - 0.5);
  add(most, most);
}

LoadCurve::Times LoadCurve::at(double rate) const {
  const auto above =
      std::min(std::ranges::upper_bound(points_, rate, {}, &Point::rate), points_.end() - 1);
  const Point& below = above[-1];
  const double place = (rate - below.rate) / (above->rate - below.rate);
  // If a step's time is linear in its sequences, then its inverse is linear in the rate.
  const auto between = [&](double one, double other) {
    return one > 0 && other > 0 ? 1 / std::lerp(1 / one, 1 / other, place) : 0;
  };
  const double reading = std::min(rate * prompt_work_s_, kNearlyFull);
  const double full = std::min(rate / most_rate(), kNearlyFull);
  // Sakasegawa's formula for a queue before many places.
  const double slot_wait_s =
      below.token_s == 0 && prompt_work_s_ > 0
          ? 0
          : std::pow(full, std::sqrt(2 * (slots_ + 1)) - 1) / (2 * (1 - full) * most_rate());
  return {between(below.prompt_s, above->prompt_s), between(below.token_s, above->token_s),
          reading * prompt_work_s_ / (2 * (1 - reading)), slot_wait_s};
}

double strain_of(const LatencyLimits& limits, double first_token_s, double token_s) {
  return std::max(limits.first_token_s ? first_token_s / *limits.first_token_s : 0,
                  limits.token_s ? token_s / *limits.token_s : 0);
}

double mean_rate(const Load& load) {
  if (!load.trace) return load.rate;
  const double span_s = load.trace->back().arrival_s - load.trace->front().arrival_s;
  return span_s > 0 ? length(*load.trace) / span_s : kMaxRequestRate;
}

double SteadyDeployment::most_rate() const {
  const double decoding = decode_.replicas * decode_.curve->most_rate();
  if (prefill_.curve == nullptr) return decoding;
  return std::min(decoding, prefill_.replicas * prefill_.curve->most_rate());
}

SteadyState SteadyDeployment::at_rate(double rate) const {
  const auto later = static_cast<double>(load_.output_len - 1);
  const LoadCurve::Times own = decode_.curve->at(rate / decode_.replicas);
  const double factor = wait_factor(load_, decode_.replicas);
  double prompt_s = own.prompt_s;
  double token_s = own.token_s;
  double wait_s = factor * (own.prompt_wait_s + own.slot_wait_s);
  if (prefill_.curve != nullptr) {
    // The first token is out before a request waits for the decoding pool.
    token_s += later > 0 ? wait_s / later : 0;
    const LoadCurve::Times first = prefill_.curve->at(rate / prefill_.replicas);
    prompt_s = first.prompt_s;
    wait_s = wait_factor(load_, prefill_.replicas) * first.prompt_wait_s;
  }
  SteadyState state{rate, prompt_s + wait_s, token_s, prompt_s + wait_s + (later * token_s)};
  if (!percentile_) return state;
  // Waits are taken to be exponential, and TPOT to vary by a twentieth of its mean. Without
  // prompts in between, it varies a third as much.
  const double tail = -std::log(1 - (*percentile_ / 100));
  const double spread = std::sqrt(3 * length_variation(load_)) * ((*percentile_ / 50) - 1);
  state.first_token_s = (prompt_s * std::max(0.1, 1 + spread)) + (tail * wait_s);
  state.token_s *= 1 + ((tail - 1) / (prefill_.curve != nullptr ? 60 : 20));
  return state;
}

SteadyState SteadyDeployment::with_users(double users, double rounds) const {
  const double rate = highest_holding(kNearlyFull * most_rate(), [&](double each) {
    return each * at_rate(each).latency_s <= users;
  });
  SteadyState state = at_rate(rate);
  const double queue_s = rate > 0 ? std::max(0.0, (users / rate) - state.latency_s) : 0;
  // All users send their first request at once.
  const SteadyPool& reader = prefill_.curve != nullptr ? prefill_ : decode_;
  const double burst_s =
      std::max(0.0, (users / reader.replicas) - 1) * reader.curve->prompt_work_s();
  const double share_of_burst =
      percentile_ ? std::max(0.0, 1 - ((1 - (*percentile_ / 100)) * rounds)) : 0.5 / rounds;
  const double queued = rounds > 1 ? 1 : 0.5;
  state.first_token_s += std::max(queued * queue_s, share_of_burst * burst_s);
  state.latency_s += queued * queue_s;
  return state;
}

SteadyState SteadyDeployment::under_load() const {
  const auto requests = static_cast<double>(load_.requests);
  if (load_.arrivals == Arrivals::Burst) return with_users(requests, 1);
  if (load_.arrivals == Arrivals::Closed)
    return with_users(load_.users, requests > 0 ? requests / load_.users : kRequestsOfUser);
  const double rate = mean_rate(load_);
  const double most = kNearlyFull * most_rate();
  if (rate <= most) return at_rate(rate);
  if (requests == 0) return at_rate(most);
  // A run that ends leaves the requests that arrive too fast in a queue.
  SteadyState state = at_rate(0.95 * most);
  const double queue_s = requests * ((1 / most) - (1 / rate)) / 2;
  state.first_token_s += queue_s;
  state.latency_s += queue_s;
  return state;
}

SteadyState SteadyDeployment::within(const LatencyLimits& limits, double most) const {
  return at_rate(highest_holding(most, [&](double rate) {
    const SteadyState state = at_rate(rate);
    return strain_of(limits, state.first_token_s, state.token_s) <= 1;
  }));
}

}  // namespace tp_plan
