#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "core/names.hpp"

namespace tp_plan {

/// The most requests that one simulation serves, which is also the most users of a closed loop.
constexpr std::int64_t kMaxRequests = 1'000'000;
constexpr double kMaxRequestRate = 1e9;
constexpr int kMaxDraftTokens = 16;

enum class Arrivals : std::uint8_t { Closed, Poisson, Even, Burst, Trace };
constexpr auto enum_names(Arrivals) {
  return name_list("closed", "poisson", "even", "burst", "trace");
}

struct ServedRequest {
  double arrival_s = 0;
  std::int64_t input_len = 1;
  std::int64_t output_len = 1;
};

/// The requests that a deployment gets.
struct Load {
  Arrivals arrivals = Arrivals::Poisson;
  int users = 0;    // of a closed loop; each sends a request when its last one is answered
  double rate = 0;  // requests a second, for Poisson and even arrivals
  /// The requests of a whole run, from an idle deployment until the last answer. With 0, the load
  /// goes on, and throughput is that of its steady state. A burst needs a number.
  std::int64_t requests = 0;
  // Lengths are uniform within mean × (1 ± spread). With a trace, these are its means.
  std::int64_t input_len = 1;
  std::int64_t output_len = 1;
  double length_spread = 0;
  /// The share of each prompt that all requests have in common, and that the cache already holds.
  double shared_prefix = 0;
  std::shared_ptr<const std::vector<ServedRequest>> trace{};  // in the order of arrival
  std::uint64_t seed = 0;

  [[nodiscard]] bool is_open() const {
    return arrivals == Arrivals::Poisson || arrivals == Arrivals::Even;
  }
  [[nodiscard]] std::int64_t longest_prompt() const;
  /// The most tokens of a prompt and its answer together.
  [[nodiscard]] std::int64_t longest_request() const;
};

/// The requests for each user on which the latencies of an endless closed loop are taken. They
/// include the opening burst, as a benchmark's do.
constexpr std::int64_t kRequestsOfUser = 10;

/// Speculative decoding: each step checks so many drafted tokens, and accepts each with this
/// probability if it accepted those before it.
struct Speculation {
  int draft_tokens = 0;
  double acceptance = 0;

  /// The mean tokens that a step adds to a sequence.
  [[nodiscard]] double tokens_per_step() const;
};

}  // namespace tp_plan
