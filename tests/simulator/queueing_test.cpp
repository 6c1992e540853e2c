#include <algorithm>
#include <cmath>
#include <map>
#include <memory>

#include "core/random.hpp"
#include "simulator/requests/serve.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

constexpr double kStep = 0.001;

/// An iteration takes one step, and longer for each token.
class LinearPrices final : public IterationPrices {
 public:
  explicit LinearPrices(double token_s = 0, int stages = 1) : token_s_(token_s), stages_(stages) {}

  [[nodiscard]] IterationTime time(std::span<const ScheduledBatch> batches) const override {
    double most = 0;
    for (const ScheduledBatch& batch : batches) {
      double tokens = batch.decoding;
      for (const PromptChunk& chunk : batch.chunks) tokens += static_cast<double>(chunk.tokens);
      most = std::max(most, tokens);
    }
    const double seconds = kStep + (most * token_s_);
    return {seconds, seconds / stages_};
  }

 private:
  double token_s_;
  int stages_;
};

/// With constant prices, a request is served for as many steps as its answer has tokens, in one of
/// so many places.
ServingSystem queue_with(const IterationPrices& prices, int places) {
  return {.decode = {&prices, {.batched_tokens = 1 << 20, .sequences = places}, {1 << 24}}};
}

Load poisson(double rate, std::int64_t output_len, double spread = 0) {
  return {.rate = rate, .requests = 200'000, .output_len = output_len, .length_spread = spread};
}

/// Poisson arrivals, and answers of exponential length.
Load markov(double rate, double mean_len) {
  std::vector<ServedRequest> trace;
  double now_s = 0;
  for (int index = 0; index < 300'000; ++index) {
    now_s -= std::log1p(-random_uniform(1, index)) / rate;
    const double tokens = -mean_len * std::log1p(-random_uniform(2, index));
    trace.push_back({now_s, 1, std::max(1LL, std::llround(tokens))});
  }
  return {.arrivals = Arrivals::Trace,
          .trace = std::make_shared<const std::vector<ServedRequest>>(std::move(trace))};
}

double mean_wait_s(const LoadStats& stats) { return stats.first_token.mean_s - kStep; }

TEST_CASE("one server's waiting time is that of Pollaczek and Khinchine") {
  const LinearPrices prices;
  for (const double busy : {0.3, 0.6, 0.8}) {
    for (const double spread : {0.0, 0.9}) {
      CAPTURE(busy);
      CAPTURE(spread);
      const double service_s = 100 * kStep;
      const LoadStats stats = serve(queue_with(prices, 1), poisson(busy / service_s, 100, spread));
      CHECK(mean_wait_s(stats) ==
            about(busy * service_s * (1 + (spread * spread / 3)) / (2 * (1 - busy)), 0.03));
      CHECK(stats.decode.busy_share == about(busy, 0.005));
    }
  }
}

TEST_CASE("in M/M/1 the waits have their exponential tail") {
  const LinearPrices prices;
  const double busy = 0.6;
  const double service_s = 1000 * kStep;
  const LoadStats stats = serve(queue_with(prices, 1), markov(busy / service_s, 1000));
  CHECK(stats.mean_latency_s == about(service_s / (1 - busy), 0.03));
  CHECK(stats.mean_in_system == about(busy / (1 - busy), 0.03));
  for (const double percentile : {90.0, 99.0})
    CHECK(stats.first_token.at(percentile) ==
          about(service_s / (1 - busy) * std::log(busy / (1 - (percentile / 100))), 0.04));
}

TEST_CASE("a cap on sequences makes Erlang's queue of several servers") {
  const LinearPrices prices;
  const int places = 4;
  const double offered = 2.8;
  double blocked = 1;
  for (int place = 1; place <= places; ++place)
    blocked = offered * blocked / (place + (offered * blocked));
  const double waits = blocked / (1 - (offered / places * (1 - blocked)));
  const LoadStats stats = serve(queue_with(prices, places), markov(offered, 1000));
  CHECK(mean_wait_s(stats) == about(waits / (places - offered), 0.04));
  CHECK(stats.decode.sequence_wait_share == about(waits, 0.03));
}

TEST_CASE("without a cap, a request waits only for the step that is running") {
  const LinearPrices prices;
  const LoadStats stats = serve(queue_with(prices, 1 << 16), poisson(500, 200, 0.5));
  CHECK(mean_wait_s(stats) == about(kStep / 2, 0.01));
  CHECK(stats.token.mean_s == about(kStep, 1e-6));
  CHECK(stats.mean_in_system == about(500 * 200.5 * kStep, 0.005));
}

TEST_CASE("even arrivals never wait below saturation, and a burst is served in turn") {
  const LinearPrices prices;
  const ServingSystem system = queue_with(prices, 1);
  CHECK(serve(system, {.arrivals = Arrivals::Even, .rate = 9.9, .output_len = 100})
            .first_token.at(100) == about(kStep, 1e-6));
  const LoadStats burst =
      serve(system, {.arrivals = Arrivals::Burst, .requests = 21, .output_len = 100});
  CHECK(mean_wait_s(burst) == about(10 * 100 * kStep, 1e-6));
}

TEST_CASE("a closed loop lies on its two asymptotes, however many its users") {
  const LinearPrices prices;
  const ServingSystem system = queue_with(prices, 8);
  Load load{.arrivals = Arrivals::Closed, .output_len = 100};
  CHECK(saturated_rate(system, load) == about(80, 0.01));
  for (const int users : {1, 4, 8, 24, 1'000'000}) {
    CAPTURE(users);
    load.users = users;
    const LoadStats stats = serve(system, load);
    // A user's next request comes just after the next batch has been formed.
    CHECK(stats.requests_per_s == about(std::min(users, 8) * 10, 0.02));
    CHECK(stats.mean_latency_s * stats.requests_per_s == about(users, 0.05));
  }
}

TEST_CASE("a pipeline's batches take turns, and its places are used again") {
  const LinearPrices prices(0, 4);
  ServingSystem system = queue_with(prices, 4);
  system.decode.stages = 4;
  for (const int users : {1, 4, 12}) {
    const LoadStats stats =
        serve(system, {.arrivals = Arrivals::Closed, .users = users, .output_len = 100});
    CHECK(stats.token.mean_s == about(kStep, 0.02));
    CHECK(stats.requests_per_s == about(std::min(users, 4) * 10, 0.03));
  }
}

TEST_CASE("speculation shortens each token by the mean of the accepted run") {
  const LinearPrices prices;
  ServingSystem system = queue_with(prices, 8);
  system.speculation = {3, 0.5};
  const Load load{.arrivals = Arrivals::Closed, .users = 4, .output_len = 2000};
  CHECK(serve(system, load).token.mean_s == about(kStep / 1.875, 0.002));
}

TEST_CASE("a shared prefix is neither read again nor held twice") {
  const LinearPrices prices(1e-5);
  ServingSystem system = queue_with(prices, 64);
  system.decode.cache.blocks = 400;
  Load load{.arrivals = Arrivals::Burst, .requests = 10, .input_len = 1600, .output_len = 16};
  CHECK(serve(system, load).decode.cache_wait_share > 0);
  load.shared_prefix = 0.9;
  const LoadStats shared = serve(system, load);
  CHECK(shared.decode.cache_wait_share == 0);
  CHECK(shared.first_token.mean_s == about(kStep + (10 * 160 * 1e-5), 1e-6));
}

struct DrawnDeployment {
  std::unique_ptr<LinearPrices> prices;
  ServingSystem system;
  Load load;
};

/// Small caches with windows and states, under every policy and every kind of load.
DrawnDeployment drawn_deployment(int seed, bool is_plain) {
  int drawn = 0;
  const auto draw = [&](int range) { return random_id(seed, drawn++, range); };
  const int stages = is_plain ? 1 : 1 + draw(3);
  DrawnDeployment all{std::make_unique<LinearPrices>(2e-6, stages), {}, {}};
  ServerPool& pool = all.system.decode;
  pool = {.prices = all.prices.get(), .stages = stages};
  pool.rules.batched_tokens = 64 << draw(4);
  pool.rules.sequences = 4 << draw(4);
  pool.rules.mixes = draw(2) == 0;
  pool.rules.reserved_share = draw(3) / 2.0;
  pool.rules.looks_ahead = draw(2) == 0;
  pool.cache.blocks = 120 + draw(300);
  if (draw(2) == 0) pool.cache.groups.push_back({1 << 30, 2, 1});
  if (!is_plain) {
    if (draw(2) == 0) pool.cache.groups.push_back({16, 2, 5});
    pool.servers = 1 + draw(3);
    pool.attention_ranks = 1 + draw(3);
    if (draw(2) == 0) (all.system.prefill = pool)->servers = 1 + draw(2);
    all.system.speculation = {draw(3), 0.6};
    all.system.block_transfer_s = 1e-5;
  }
  all.system.request_delay_s = 0.002;
  all.load = {.arrivals = static_cast<Arrivals>(draw(4)),
              .users = 1 + draw(60),
              .rate = 20.0 + draw(100),
              .requests = 200,
              .input_len = 50 + draw(200),
              .output_len = 20 + draw(300),
              .length_spread = draw(3) / 2.0,
              .seed = static_cast<std::uint64_t>(seed)};
  return all;
}

TEST_CASE("any deployment keeps Little's law, answers every request, and repeats itself") {
  double preemptions = 0;
  for (int seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    const auto [prices, system, load] = drawn_deployment(seed, false);
    ServingLog log;
    const LoadStats stats = serve(system, load, &log);
    CHECK(stats.mean_in_system == about(stats.requests_per_s * stats.mean_latency_s, 1e-9));
    CHECK(log.requests.size() == 200);
    CHECK(std::ranges::all_of(log.requests, [](const RequestRecord& each) {
      return each.request.arrival_s < each.first_token_s && each.first_token_s <= each.finished_s;
    }));
    CHECK(serve(system, load).token.seconds == serve(system, load).token.seconds);
    preemptions += stats.decode.preemptions;
  }
  CHECK(preemptions > 0);
}

TEST_CASE("an endless load keeps Little's law too, and its seed decides it") {
  const LinearPrices prices(2e-6);
  const ServingSystem system = queue_with(prices, 64);
  Load load{.rate = 150, .input_len = 500, .output_len = 200, .length_spread = 0.5};
  const LoadStats stats = serve(system, load);
  CHECK(stats.mean_in_system == about(load.rate * stats.mean_latency_s, 0.03));
  load.seed = 1;
  CHECK(serve(system, load).token.mean_s != stats.token.mean_s);
  CHECK(serve(system, load).token.mean_s == about(stats.token.mean_s, 0.02));
}

/// Follows each sequence's tokens through the log, which the scheduler itself never does.
void check_cache(const ServingLog& log, const ServerPool& pool) {
  std::map<int, std::int64_t> cached;
  for (const IterationRecord& iteration : log.iterations) {
    for (const int id : iteration.preempted) cached.erase(id);
    std::int64_t tokens = std::ssize(iteration.decoding);
    for (const int id : iteration.decoding) cached.at(id) += iteration.steps;
    for (const PromptChunk& chunk : iteration.chunks) {
      REQUIRE(cached[chunk.request] == chunk.cached);
      cached[chunk.request] += chunk.tokens;
      tokens += chunk.tokens;
    }
    std::int64_t blocks = 0;
    int running = 0;
    for (const auto& [id, held] : cached) {
      if (log.requests[id].finished_s <= iteration.start_s) continue;
      blocks += pool.cache.blocks_for(held);
      ++running;
    }
    REQUIRE(blocks <= pool.cache.blocks - iteration.free_blocks);
    if (!pool.rules.looks_ahead) REQUIRE(blocks == pool.cache.blocks - iteration.free_blocks);
    REQUIRE(iteration.free_blocks >= 0);
    REQUIRE(tokens <= pool.rules.batched_tokens);
    REQUIRE(running <= pool.rules.sequences);
  }
}

TEST_CASE("no batch exceeds the budget, the cap or the cache, whose blocks are counted exactly") {
  for (int seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    const auto [prices, system, load] = drawn_deployment(seed, true);
    ServingLog log;
    const LoadStats stats = serve(system, load, &log);
    check_cache(log, system.decode);
    if (system.decode.rules.reserved_share == 1) CHECK(stats.decode.preemptions == 0);
  }
}

}  // namespace
}  // namespace tp_plan::testing
