#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "planner/serving/pool_rules.hpp"

// The kernels by which a serving engine's tokens reach their experts. The lowering, the memory and
// the exports all ask here, so that what is priced is what is launched.

namespace tp_plan {

enum class TokenExchange : std::uint8_t {
  Gather,   // an all-gather and a reduce-scatter
  DeepEp2,  // one kernel for prompts and for decoding, which a CUDA graph can hold
  DeepEp,   // the normal kernels for prompts, and the low-latency ones for decoding
  /// The same library, where a server that decodes also reads its prompts by the low-latency
  /// kernels.
  DeepEpLowLatency,
  OneSided,  // writes into the memory of peers on NVLink
};

/// An all-to-all if it moves less than gathering does, and the engine has one for this server.
TokenExchange token_exchange(const Plan& server);

/// The tokens of a rank that DeepEP's low-latency buffers are made for.
std::int64_t low_latency_tokens(const Plan& server, const EngineLimits& limits,
                                const Speculation& speculation);

/// The buffers of the all-to-all on one rank, which have room for the worst routing.
double exchange_buffer_bytes(const Plan& server, const EngineLimits& limits,
                             const Speculation& speculation);

/// The tokens for all of whose experts a rank sets rows aside in an iteration.
double routed_tokens(const Plan& server, const EngineLimits& limits,
                     const Speculation& speculation);

/// Lowers an engine's usual limits to where the low-latency buffers leave room for a cache.
EngineLimits within_exchange(const Plan& server, EngineLimits limits);

/// Why the all-to-all cannot take an iteration of these limits. Empty if it can.
std::string exchange_obstacle(const Pool& pool, PoolRole role, const Speculation& speculation);

/// Whether the ranks that share the experts lie in one NVLink domain.
bool experts_share_nvlink(const Plan& server);

/// The type of the routed experts, if SGLang has kernels for it that read DeepEP's rows: bf16, fp8
/// in blocks of 128 × 128, or NVFP4 with GEMMs in that type.
std::optional<DType> batched_expert_format(const Plan& server);

}  // namespace tp_plan
