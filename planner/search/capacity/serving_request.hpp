#pragma once

#include <optional>

#include "planner/search/capacity/pool_pins.hpp"
#include "planner/search/search.hpp"
#include "planner/serving/pool_rules.hpp"
#include "planner/serving/serving_plan.hpp"

namespace tp_plan {

/// What a search for a deployment under a load is asked.
struct ServingRequest {
  SearchRequest search;  // for inference at the load's mean lengths, on one kind of device
  Load load{};
  Speculation speculation{};
  LatencyLimits limits{};
  std::optional<bool> disaggregate{};
  PoolPins aggregated{};  // its dp counts the ranks of all replicas, as --dp does
  PoolPins prefill{};
  PoolPins decode{};
  int most_server_devices = kMaxDevices;  // unless pins ask for more

  /// A measured run is neither refused nor given other limits than its engine's usual ones.
  [[nodiscard]] bool was_run() const { return search.pins.was_run; }
  /// Whether the rate is left to the search.
  [[nodiscard]] bool seeks_rate() const { return load.is_open() && load.rate == 0; }
  [[nodiscard]] const PoolPins& pins_of(PoolRole role) const {
    if (role == PoolRole::Both) return aggregated;
    return role == PoolRole::Prefill ? prefill : decode;
  }
};

}  // namespace tp_plan
