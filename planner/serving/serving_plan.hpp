#pragma once

#include <optional>

#include "planner/plan.hpp"
#include "simulator/requests/load.hpp"

// A plan for continuous batching under a load.

namespace tp_plan {

/// What an engine is launched with. The first two hold for each rank of data-parallel attention.
struct EngineLimits {
  std::int64_t batched_tokens = 8192;
  int sequences = 256;
  /// The engine's own flag: vLLM's --gpu-memory-utilization, SGLang's --mem-fraction-static or
  /// TensorRT-LLM's free_gpu_memory_fraction.
  double memory_share = 0.9;

  friend bool operator==(const EngineLimits&, const EngineLimits&) = default;
};

/// Equal servers.
struct Pool {
  /// One server, as a plan for inference at the load's mean lengths. Its dp is above 1 only for
  /// data-parallel attention, where its ranks share the experts. Its batch is only what `verify`
  /// and `run` use.
  Plan server;
  int replicas = 1;
  EngineLimits limits{};

  [[nodiscard]] int devices() const { return replicas * server.layout.devices(); }
};

/// Limits on each request's TTFT and TPOT: on their mean, or on that percentile.
struct LatencyLimits {
  std::optional<double> first_token_s{};
  std::optional<double> token_s{};
  std::optional<double> percentile{};
};

struct ServingPlan {
  Pool decode;  // it also reads the prompts, if there is no pool for that
  std::optional<Pool> prefill{};
  Cluster cluster{};  // all the GPUs on offer
  Load load{};
  Speculation speculation{};
  LatencyLimits limits{};

  [[nodiscard]] int devices() const {
    return decode.devices() + (prefill ? prefill->devices() : 0);
  }
};

}  // namespace tp_plan
