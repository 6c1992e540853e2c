#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "planner/search/capacity/serving_request.hpp"
#include "simulator/requests/serve.hpp"

// A quick estimate of a deployment in its steady state, from the times of a few iterations and the
// formulas of queues. The search uses it to choose what to simulate, and never shows it.

namespace tp_plan {

/// How one server fares as its sequences grow in number.
class LoadCurve {
 public:
  /// The server is the system's only one.
  LoadCurve(const ServingSystem& system, PoolRole role, const Load& load);

  /// The requests a second at which it is full.
  [[nodiscard]] double most_rate() const { return std::min(points_.back().rate, front_end_rate_); }
  /// The sequences that all its schedulers then run.
  [[nodiscard]] double most_sequences() const { return slots_; }

  struct Times {
    double prompt_s = 0;       // for a prompt that finds none before it
    double token_s = 0;        // TPOT
    double prompt_wait_s = 0;  // behind other prompts, if they arrive at random
    double slot_wait_s = 0;    // for a place among the sequences, likewise
  };
  /// At a rate below `most_rate`.
  [[nodiscard]] Times at(double rate) const;
  /// What one more prompt adds to a queue of them.
  [[nodiscard]] double prompt_work_s() const { return prompt_work_s_; }

 private:
  struct Point {
    double rate = 0;
    double prompt_s = 0;
    double token_s = 0;
  };
  std::vector<Point> points_;  // by their rate, from an idle server on
  double slots_ = 1;
  double prompt_work_s_ = 0;
  double front_end_rate_ = INFINITY;
};

struct SteadyPool {
  const LoadCurve* curve = nullptr;  // null for a prefill pool that is absent
  int replicas = 0;
};

struct SteadyState {
  double rate = 0;
  // These two are at the limits' percentile.
  double first_token_s = 0;
  double token_s = 0;
  double latency_s = 0;
};

/// The larger of TTFT and TPOT, each divided by its limit. Above 1, a limit is missed.
double strain_of(const LatencyLimits& limits, double first_token_s, double token_s);

class SteadyDeployment {
 public:
  /// The curves and the load must outlive it.
  SteadyDeployment(SteadyPool decode, SteadyPool prefill, const Load& load,
                   std::optional<double> percentile)
      : decode_(decode), prefill_(prefill), load_(load), percentile_(percentile) {}

  [[nodiscard]] double most_rate() const;
  /// Under an open load below `most_rate`.
  [[nodiscard]] SteadyState at_rate(double rate) const;
  /// Under the load itself, which has a size. A rate that is too high counts as the highest.
  [[nodiscard]] SteadyState under_load() const;
  /// At the highest rate up to `most` that keeps the limits, which is 0 if none does.
  [[nodiscard]] SteadyState within(const LatencyLimits& limits, double most) const;

 private:
  [[nodiscard]] SteadyState with_users(double users, double rounds) const;

  SteadyPool decode_;
  SteadyPool prefill_;
  const Load& load_;
  std::optional<double> percentile_;
};

/// The mean requests a second of an open load or a trace.
double mean_rate(const Load& load);

}  // namespace tp_plan
