#include "simulator/requests/serve.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "core/error.hpp"
#include "simulator/requests/event_loop.hpp"

namespace tp_plan {
namespace {

/// The part of a system, and of its load, that stands for all of it.
struct Sample {
  ServingSystem system;
  Load load;
  int parts = 1;
  double scale = 1;  // the whole load over this one
};

int equal_parts(const ServingSystem& system) {
  return std::gcd(system.decode.servers, system.prefill ? system.prefill->servers : 0);
}

ServingSystem one_part(ServingSystem system, int parts) {
  system.decode.servers /= parts;
  if (system.prefill) system.prefill->servers /= parts;
  return system;
}

Sample sample_of(const ServingSystem& system, Load load, bool is_whole) {
  // With this many users or requests in a part, one more or less hardly matters.
  constexpr int kManyUsers = 32;
  constexpr int kManyRequests = 256;
  // Beyond this, a closed loop's users send fewer requests each.
  constexpr std::int64_t kEnoughRequests = 100'000;
  if (load.arrivals == Arrivals::Burst) {
    load.arrivals = Arrivals::Closed;
    load.users = static_cast<int>(load.requests);
  }
  int parts = is_whole || load.trace ? 1 : equal_parts(system);
  const auto share = [&](std::int64_t count) {
    return std::llround(static_cast<double>(count) / parts);
  };
  double scale = parts;
  if (load.arrivals == Arrivals::Closed) {
    if (load.users / parts < kManyUsers) parts = std::gcd(parts, load.users);
    scale = static_cast<double>(load.users) / static_cast<double>(share(load.users));
    load.users = static_cast<int>(share(load.users));
    const std::int64_t users = load.users;
    load.requests = load.requests > 0
                        ? std::max(1LL, share(load.requests))
                        : std::clamp(kEnoughRequests, 4 * users, kRequestsOfUser * users);
  } else if (load.requests > 0) {
    if (load.requests / parts < kManyRequests) scale = parts = 1;
    load.requests = share(load.requests);
  }
  return {one_part(system, parts), load, parts, scale};
}

template <class IsDone>
void run_until(EventLoop& loop, const IsDone& is_done) {
  constexpr int kEventsBetweenChecks = 1 << 14;
  for (std::int64_t events = 1; !is_done() && loop.step(); ++events) {
    if (events % kEventsBetweenChecks == 0) check_interrupt();
  }
}

void add(Latencies& latencies, double seconds) {
  latencies.seconds.push_back(seconds);
  latencies.mean_s += (seconds - latencies.mean_s) / length(latencies.seconds);
}

PoolStats pool_stats(const EventLoop& loop, const ServerPool& pool, bool of_prefill) {
  const PoolActivity& totals = loop.totals(of_prefill);
  return {
      .busy_share = std::min(1.0, totals.busy_s / pool.servers / loop.now_s()),
      .mean_sequences =
          totals.busy_s > 0 ? totals.sequence_s / totals.busy_s / pool.attention_ranks : 0,
      .peak_cache_share = std::min(1.0, totals.peak_cache_share),
      .preemptions = static_cast<double>(totals.preemptions) / static_cast<double>(loop.arrived())};
}

/// The figures of these requests. The rates are those of a run that has only them.
LoadStats stats_of(const EventLoop& loop, const Sample& sample,
                   std::span<const Sequence> measured) {
  LoadStats stats;
  stats.decode = pool_stats(loop, sample.system.decode, false);
  if (sample.system.prefill) stats.prefill = pool_stats(loop, *sample.system.prefill, true);
  const auto count = static_cast<double>(measured.size());
  double tokens = 0;
  for (const Sequence& each : measured) {
    const auto& [arrival_s, input_len, output_len] = each.request;
    add(stats.first_token, each.first_token_s - arrival_s);
    if (output_len > 1)
      add(stats.token,
          (each.finished_s - each.first_token_s) / static_cast<double>(output_len - 1));
    stats.mean_latency_s += (each.finished_s - arrival_s) / count;
    stats.mean_transfer_s += each.transfer_s / count;
    stats.decode.cache_wait_share += each.has_waited_for_cache ? 1 / count : 0;
    stats.decode.sequence_wait_share += each.has_waited_for_cap ? 1 / count : 0;
    tokens += static_cast<double>(output_len);
  }
  stats.requests = std::llround(count * sample.scale);
  stats.requests_per_s = sample.scale * count / loop.now_s();
  stats.tokens_per_s = sample.scale * tokens / loop.now_s();
  stats.mean_in_system = sample.scale * loop.request_seconds() / loop.now_s();
  return stats;
}

void set_steady_rate(LoadStats& stats, double requests_per_s, const Load& load) {
  stats.requests_per_s = requests_per_s;
  stats.tokens_per_s = requests_per_s * static_cast<double>(load.output_len);
}

/// Measures the requests that arrive once the system has turned over twice. Later ones keep coming
/// until those are answered.
LoadStats serve_endless(EventLoop& loop, const Sample& sample, std::int64_t least_measured) {
  constexpr std::int64_t kLeastWarmUp = 64;
  constexpr std::int64_t kMostWarmUp = kMaxRequests / 4;
  const auto in_system = [&] { return loop.arrived() - loop.answered(); };
  run_until(loop, [&] {
    return loop.answered() >= std::max(kLeastWarmUp, 2 * in_system()) ||
           loop.arrived() >= kMostWarmUp;
  });
  const std::int64_t first = loop.arrived();
  const std::int64_t count = round_up(
      std::clamp(std::max(3 * in_system(), least_measured), 2 * RequestSource::kRound, kMostWarmUp),
      RequestSource::kRound);
  const double begin_s = loop.now_s();
  const double before = loop.request_seconds();
  run_until(loop, [&] { return loop.arrived() >= first + count; });
  const double mean_in_system = (loop.request_seconds() - before) / (loop.now_s() - begin_s);
  std::int64_t next = first;
  run_until(loop, [&] {
    while (next < first + count && loop.sequences()[next].finished_s > 0) ++next;
    return next == first + count;
  });
  LoadStats stats = stats_of(loop, sample, std::span(loop.sequences()).subspan(first, count));
  set_steady_rate(stats, sample.load.rate, sample.load);
  stats.mean_in_system = sample.scale * mean_in_system;
  return stats;
}

/// The requests that keep all of a pool's schedulers busy, with a few waiting.
std::int64_t filling_users(const ServerPool& pool, const Load& load, std::int64_t most_running) {
  Sequence usual;
  usual.shared =
      static_cast<std::int64_t>(load.shared_prefix * static_cast<double>(load.input_len));
  const std::int64_t blocks = own_blocks(pool.cache, usual, load.input_len + (load.output_len / 4));
  const std::int64_t running = std::min({std::int64_t{pool.rules.sequences}, most_running,
                                         pool.cache.blocks / std::max<std::int64_t>(1, blocks)});
  return (running + (running / 4) + (std::int64_t{3} * pool.stages)) * pool.servers *
         pool.attention_ranks;
}

std::int64_t filling_users(const ServingSystem& system, const Load& load) {
  std::int64_t users = filling_users(system.decode, load, kMaxRequests);
  if (const std::optional<ServerPool>& pool = system.prefill)
    users += filling_users(*pool, load,
                           2 * ceil_div(pool->rules.batched_tokens, load.input_len) * pool->stages);
  return users;
}

/// The rate is taken while the system is full: from when each user has had an answer, until the
/// first of them stops.
LoadStats serve_users(EventLoop& loop, const Sample& sample) {
  const Load& load = sample.load;
  run_until(loop, [&] { return loop.answered() >= load.users; });
  const double begin_s = loop.now_s();
  const std::int64_t before = loop.answered();
  run_until(loop, [&] { return loop.answered() >= load.requests - load.users; });
  const double rate = static_cast<double>(loop.answered() - before) / (loop.now_s() - begin_s);
  run_until(loop, [] { return false; });
  LoadStats stats = stats_of(loop, sample, loop.sequences());
  set_steady_rate(stats, sample.scale * rate, load);
  stats.mean_in_system = sample.scale * load.users;
  return stats;
}

/// Users beyond those who fill the system only lengthen its queue, by Little's law.
void add_waiting_users(double users, LoadStats& stats) {
  const double wait_s = users / stats.requests_per_s;
  for (double& seconds : stats.first_token.seconds) seconds += wait_s;
  stats.first_token.mean_s += wait_s;
  stats.mean_latency_s += wait_s;
  stats.mean_in_system += users;
}

}  // namespace

double Latencies::at(std::optional<double> percentile) const {
  if (!percentile || seconds.empty()) return mean_s;
  // Between two requests it interpolates, as NumPy does for the engines' benchmarks.
  std::vector<double> sorted = seconds;
  const double place = *percentile / 100 * (length(sorted) - 1);
  const auto below = sorted.begin() + static_cast<std::ptrdiff_t>(place);
  std::nth_element(sorted.begin(), below, sorted.end());
  if (below + 1 == sorted.end()) return *below;
  return std::lerp(*below, *std::min_element(below + 1, sorted.end()), place - std::floor(place));
}

LoadStats serve(const ServingSystem& system, const Load& load, ServingLog* log,
                std::int64_t least_measured) {
  const bool has_endless_users = load.arrivals == Arrivals::Closed && load.requests == 0;
  Load simulated = load;
  if (has_endless_users)
    simulated.users =
        static_cast<int>(std::min<std::int64_t>(load.users, 2 * filling_users(system, load)));
  const Sample sample = sample_of(system, simulated, log != nullptr);
  EventLoop loop(sample.system, sample.load, sample.parts, false, log);
  LoadStats stats;
  if (has_endless_users) {
    stats = serve_users(loop, sample);
    ensure(loop.answered() == loop.arrived(), "every user is answered");
    add_waiting_users(load.users - simulated.users, stats);
  } else if (load.is_open() && load.requests == 0) {
    stats = serve_endless(loop, sample, least_measured);
  } else {
    run_until(loop, [] { return false; });
    ensure(loop.answered() == loop.arrived(), "every request is answered");
    stats = stats_of(loop, sample, loop.sequences());
  }
  if (log != nullptr) log->requests.assign(loop.sequences().begin(), loop.sequences().end());
  return stats;
}

LoadStats serve_overload(const ServingSystem& system, const Load& load, double saturated_rate,
                         ServingLog* log) {
  constexpr std::int64_t kRounds = 3;
  Load full = load;
  full.arrivals = Arrivals::Closed;
  full.users = static_cast<int>(std::min(filling_users(system, load), kMaxRequests / kRounds));
  full.requests = kRounds * full.users;
  LoadStats stats = serve(system, full, log);
  set_steady_rate(stats, saturated_rate, load);
  // On average, half of what has arrived in excess during those rounds is waiting.
  add_waiting_users(static_cast<double>(full.requests) * ((load.rate / saturated_rate) - 1) / 2,
                    stats);
  return stats;
}

double saturated_rate(const ServingSystem& system, const Load& load) {
  constexpr std::int64_t kLeastMeasured = 256;
  const int parts = equal_parts(system);
  const ServingSystem part = one_part(system, parts);
  Load full = load;
  full.arrivals = Arrivals::Closed;
  full.users = static_cast<int>(std::min(filling_users(part, load), kMaxRequests / 4));
  full.requests = 0;
  full.trace = nullptr;
  EventLoop loop(part, full, 1, true, nullptr);
  run_until(loop, [&] { return loop.answered() >= full.users + (full.users / 2); });
  const double begin_s = loop.now_s();
  const std::int64_t before = loop.answered();
  const std::int64_t count = std::max(kLeastMeasured, std::int64_t{2} * full.users);
  run_until(loop, [&] { return loop.answered() >= before + count; });
  return parts * static_cast<double>(loop.answered() - before) / (loop.now_s() - begin_s);
}

}  // namespace tp_plan
