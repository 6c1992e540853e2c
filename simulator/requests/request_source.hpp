#pragma once

#include <cstdint>
#include <vector>

#include "simulator/requests/load.hpp"

namespace tp_plan {

/// Uniform values in (0, 1) by stratified sampling: each round takes the middles of equal intervals
/// in a random order. So even a short run has the stated means.
class StratifiedDraws {
 public:
  StratifiedDraws(std::uint64_t key, std::int64_t round);

  double next();

 private:
  std::uint64_t key_;
  std::vector<int> order_;
  std::int64_t drawn_ = 0;
};

/// The requests of a load, one after another. Those of a closed loop or a burst arrive at time 0.
class RequestSource {
 public:
  /// An endless load draws its lengths and arrivals in rounds of so many.
  static constexpr std::int64_t kRound = 1024;

  /// With a `stride` above 1, an open load yields only each such arrival, as one of that many
  /// servers gets them by round robin. `load.requests` counts those that are yielded.
  RequestSource(const Load& load, int stride);

  ServedRequest next();

 private:
  [[nodiscard]] std::int64_t length_at(std::int64_t mean, double draw) const;

  const Load& load_;
  int stride_;
  StratifiedDraws inputs_;
  StratifiedDraws outputs_;
  StratifiedDraws gaps_;
  std::int64_t yielded_ = 0;
  double arrival_s_ = 0;
};

}  // namespace tp_plan
