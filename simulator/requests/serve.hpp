#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "simulator/requests/batch.hpp"
#include "simulator/requests/block_pool.hpp"
#include "simulator/requests/load.hpp"

// The request simulator: an event loop over the schedulers of a deployment's servers.

namespace tp_plan {

/// How an engine forms its batches.
struct SchedulerRules {
  std::int64_t batched_tokens = 8192;  // the token budget of an iteration
  int sequences = 256;
  bool mixes = true;  // otherwise prompts go first, in iterations of their own
  /// The share of the answers still to come for which admission keeps room in the cache. With 1,
  /// nothing is ever pre-empted.
  double reserved_share = 0;
  /// Each batch is formed while the one before it runs, so an arrival waits one iteration longer.
  bool looks_ahead = false;
};

/// Equal servers behind a router.
struct ServerPool {
  const IterationPrices* prices = nullptr;
  SchedulerRules rules{};
  BlockPool cache{};  // of each attention rank
  int servers = 1;
  int attention_ranks = 1;  // the schedulers of one server, which keep in step
  int stages = 1;
};

struct ServingSystem {
  ServerPool decode{};  // it also reads the prompts, if there is no pool for that
  std::optional<ServerPool> prefill{};
  Speculation speculation{};
  // The front end's work for a request, and for each token of its prompt.
  double request_host_s = 0;
  double prompt_token_delay_s = 0;
  double request_delay_s = 0;  // a further delay, which holds up no other request
  // The time for a cache to pass between the pools, and for each of the decoding pool's blocks.
  double transfer_latency_s = 0;
  double block_transfer_s = 0;
};

/// One latency of every measured request.
struct Latencies {
  std::vector<double> seconds{};
  double mean_s = 0;

  /// That percentile, between 0 and 100, or without one the mean.
  [[nodiscard]] double at(std::optional<double> percentile) const;
};

/// How one pool fared.
struct PoolStats {
  double busy_share = 0;        // of the time
  double mean_sequences = 0;    // that a scheduler runs, over the time that it is busy
  double peak_cache_share = 0;  // of the fullest cache
  // The shares of the requests that had to wait for room in the cache, and below the cap.
  double cache_wait_share = 0;
  double sequence_wait_share = 0;
  double preemptions = 0;  // for each request
};

struct LoadStats {
  Latencies first_token{};  // TTFT, queueing included
  Latencies token{};        // TPOT, of the requests that have a second token
  double mean_latency_s = 0;
  double requests_per_s = 0;
  double tokens_per_s = 0;    // generated ones
  double mean_in_system = 0;  // requests that have arrived and are not answered, over time
  double mean_transfer_s = 0;
  PoolStats decode{};
  PoolStats prefill{};
  std::int64_t requests = 0;  // that the figures stand for, in the whole deployment
};

/// Iterations that follow one another with the same sequences.
struct IterationRecord {
  bool of_prefill_pool = false;
  int server = 0;
  int rank = 0;
  double formed_s = 0;  // the scheduler knew of the requests that had reached it by then
  double start_s = 0;
  double end_s = 0;
  std::int64_t steps = 1;  // above 1 only without prompts
  std::vector<int> decoding{};
  std::vector<PromptChunk> chunks{};
  std::vector<int> preempted{};
  std::int64_t free_blocks = 0;  // during the last step
};

struct RequestRecord {
  ServedRequest request{};
  double reached_s = 0;  // when the front end passed it to a scheduler
  double first_token_s = 0;
  double finished_s = 0;
};

/// All that happened, with times counted from the start of the load.
struct ServingLog {
  std::vector<RequestRecord> requests{};  // in the order of arrival
  std::vector<IterationRecord> iterations{};
};

/// Serves the load. Each cache must hold the longest request, and an open load without a number of
/// requests must be below `saturated_rate`. Servers that would fare alike are simulated once,
/// unless a log is asked for. Of such an open load, at least `least_measured` requests count.
LoadStats serve(const ServingSystem& system, const Load& load, ServingLog* log = nullptr,
                std::int64_t least_measured = 0);

/// An endless open load above that rate has no steady latencies. These are the ones of a system
/// that is full, while its queue grows.
LoadStats serve_overload(const ServingSystem& system, const Load& load, double saturated_rate,
                         ServingLog* log = nullptr);

/// The requests a second that the system answers when requests of this load's lengths always wait.
double saturated_rate(const ServingSystem& system, const Load& load);

}  // namespace tp_plan
