#include "planner/serving/server_memory.hpp"

#include <algorithm>
#include <cmath>

#include "planner/kv_cache.hpp"
#include "planner/paged_cache.hpp"
#include "planner/serving/engine.hpp"
#include "planner/serving/engine_defaults.hpp"
#include "planner/serving/stage_footprint.hpp"
#include "planner/serving/token_exchange.hpp"

namespace tp_plan {
namespace {

constexpr double kMebibyte = 1 << 20;

/// What a rank needs besides its weights and its cache.
struct WorkingMemory {
  double activations = 0;
  double graphs = 0;
  double at_start = 0;   // the context and NCCL, which exist before the engine first measures
  double libraries = 0;  // what kernels and collectives set up at their first use

  [[nodiscard]] double sum() const { return activations + graphs + at_start + libraries; }
};

double sampler_bytes(const Plan& server, const StageFootprint& stage, double rows, bool is_early) {
  const auto logit = static_cast<double>(bytes_per_element(server.workload.dtype));
  if (!is_early) return stage.words * rows * (logit + 4);
  // The logits, the probabilities and the noise are in fp32, and the top-k kernel has a row for
  // each multiprocessor.
  const double scratch_rows = std::min<double>(rows, server.cluster.device.multiprocessors);
  return stage.words * ((rows * (logit + 12)) + (4 * scratch_rows));
}

double activation_bytes(const Plan& server, const StageFootprint& stage, const EngineLimits& limits,
                        const Speculation& speculation, bool is_early) {
  constexpr double kCublasBytes = 40 * kMebibyte;
  constexpr double kExpandedTokens = 65536;  // latent attention reads a context in such pieces
  const auto tokens = static_cast<double>(limits.batched_tokens);
  const double rows = std::min(tokens, limits.sequences * (1.0 + speculation.draft_tokens));
  const double in_layers =
      (tokens * stage.layer_token_bytes) + (kExpandedTokens * stage.expanded_token_bytes);
  const double in_sampler =
      sampler_bytes(server, stage, rows, is_early) + ((tokens + rows) * stage.hidden_token_bytes);
  const double routed = routed_tokens(server, limits, speculation);
  return kCublasBytes + (routed * stage.expert_token_bytes) + std::max(in_layers, in_sampler);
}

WorkingMemory working_memory(const Plan& server, const StageFootprint& stage,
                             const EngineLimits& limits, const Speculation& speculation,
                             bool is_early) {
  constexpr double kKernelBytes = 256 * kMebibyte;
  constexpr double kGraphPoolBytes = 360 * kMebibyte;
  constexpr double kLaterGraphShare = 0.45;
  constexpr double kPeerBytes = 30 * kMebibyte;
  // A stage's ranks have two communicators from the start. The first pass adds those of the logits'
  // all-gather and of the fused all-reduce, with its buffers.
  constexpr double kFirstCommunicators = 2;
  constexpr double kLaterCommunicators = 3;
  const DeviceSpec& device = server.cluster.device;
  const int peers = server.layout.stage_size() - 1;
  const double communicator = peers > 0 ? static_cast<double>(device.communicator_bytes) : 0;
  const bool is_later_vllm = engine_of(server.target) == Engine::Vllm && !is_early;
  return {
      .activations = activation_bytes(server, stage, limits, speculation, is_early),
      .graphs = (is_later_vllm ? kLaterGraphShare : 1) * captured_share(limits.sequences) *
                (kGraphPoolBytes + (server.target[Coefficient::GraphBytes] * stage.layers)),
      .at_start = static_cast<double>(device.context_bytes) + (kFirstCommunicators * communicator),
      .libraries = kKernelBytes + (kLaterCommunicators * communicator) +
                   (kPeerBytes * std::min(peers, 7)) +
                   exchange_buffer_bytes(server, limits, speculation)};
}

/// The cache is a linear function of the engine's flag: share × `whole` - `taken`.
struct CacheRule {
  WorkingMemory working;
  double whole = 0;
  double taken = 0;
  double most = 0;  // what the GPU really has left

  [[nodiscard]] double bytes(double share) const { return std::min(most, (share * whole) - taken); }
  [[nodiscard]] double largest_share() const { return whole > 0 ? (most + taken) / whole : 1; }
};

CacheRule cache_rule(const Plan& server, const StageFootprint& stage, const EngineLimits& limits,
                     const Speculation& speculation) {
  const auto device = static_cast<double>(server.cluster.device.memory_bytes);
  const double weights = stage.weight_bytes;
  const bool is_early = is_early_vllm(server.target);
  WorkingMemory working = working_memory(server, stage, limits, speculation, is_early);
  const auto left = [&] { return device - weights - working.sum(); };
  switch (engine_of(server.target)) {
    case Engine::Sglang: return {working, device - working.at_start, weights, left()};
    case Engine::Trtllm: return {working, left(), 0, left()};
    case Engine::Vllm: break;
  }
  double counted = working.activations + (is_early ? 0 : working.graphs);
  // Nearly all measured start-ups are of an early release. So without a version, the cache is the
  // smaller of an early and a late release's.
  if (!vllm_release(server.target)) {
    working.activations = activation_bytes(server, stage, limits, speculation, true);
    counted = std::max(counted, working.activations);
  }
  return {working, device, weights + counted + working.libraries, left()};
}

/// SGLang and TensorRT-LLM keep recurrent states apart, with a slot for every sequence that may
/// run.
bool has_state_slots(const Plan& server) {
  return engine_of(server.target) != Engine::Vllm && !pools_tokens(server.graph);
}

/// The blocks of a stage, which are yet to be counted.
BlockPool empty_pool(const Plan& server, const StageFootprint& stage, int draft_tokens) {
  if (!has_state_slots(server)) {
    BlockPool pool = vllm_blocks(server, stage.segments, vllm_page_tokens(server.target));
    // Each drafted token may be the last that is accepted, so its state is kept.
    for (CacheGroup& group : pool.groups)
      group.blocks *= group.page_tokens == kStateTokens ? 1 + draft_tokens : 1;
    return pool;
  }
  // SGLang gives windows a pool of 0.8 times the tokens of the other layers, and those run out
  // first. TensorRT-LLM keeps every token in every layer.
  const bool is_sglang = engine_of(server.target) == Engine::Sglang;
  const CacheSizes sizes = cache_sizes(server, stage.segments);
  const std::int64_t local = is_sglang && sizes.full_token_bytes > 0
                                 ? sizes.local_token_bytes * 4 / 5
                                 : sizes.local_token_bytes;
  const std::int64_t page_tokens = is_sglang ? 1 : 32;
  return {.groups = {{.page_tokens = page_tokens}},
          .block_bytes = page_tokens * (sizes.full_token_bytes + local)};
}

double state_slot_bytes(const Plan& server, const StageFootprint& stage, int draft_tokens) {
  if (!has_state_slots(server)) return 0;
  return static_cast<double>(cache_sizes(server, stage.segments).state_bytes * (1 + draft_tokens));
}

/// The tokens that would fill the pool if no layer forgot any.
std::int64_t tokens_of(const BlockPool& pool) {
  double blocks_of_token = 0;
  for (const CacheGroup& group : pool.groups)
    blocks_of_token += static_cast<double>(group.blocks) / static_cast<double>(group.page_tokens);
  return std::llround(static_cast<double>(pool.blocks) / blocks_of_token);
}

ServerMemory stage_memory(const Plan& server, const StageFootprint& stage,
                          const EngineLimits& limits, const Speculation& speculation) {
  constexpr std::int64_t kMostBlocks = std::int64_t{1} << 40U;  // of a stage that keeps nothing
  const CacheRule rule = cache_rule(server, stage, limits, speculation);
  const WorkingMemory& working = rule.working;
  const double states =
      limits.sequences * state_slot_bytes(server, stage, speculation.draft_tokens);
  const double cache = rule.bytes(limits.memory_share) - states;
  ServerMemory memory{.device_bytes = server.cluster.device.memory_bytes,
                      .weight_bytes = std::llround(stage.weight_bytes),
                      .activation_bytes = std::llround(working.activations),
                      .graph_bytes = std::llround(working.graphs),
                      .other_bytes = std::llround(working.at_start + working.libraries + states),
                      .cache_bytes = std::llround(cache),
                      .cache = empty_pool(server, stage, speculation.draft_tokens)};
  if (memory.cache_bytes > 0)
    memory.cache.blocks =
        memory.cache.block_bytes > 0 ? memory.cache_bytes / memory.cache.block_bytes : kMostBlocks;
  return memory;
}

/// Recurrent states get about half of the cache, as in SGLang.
int sequences_with_states(const Plan& server, const EngineLimits& limits) {
  constexpr double kStateShare = 0.9 / 1.9;
  double most = limits.sequences;
  for (const StageFootprint& stage : stage_footprints(server, false)) {
    const double slot = state_slot_bytes(server, stage, 0);
    if (slot == 0) continue;
    const CacheRule rule = cache_rule(server, stage, limits, {});
    most = std::min(most, kStateShare * rule.bytes(limits.memory_share) / slot);
  }
  return static_cast<int>(std::max(1.0, most));
}

}  // namespace

EngineLimits usual_limits(const Plan& server, std::int64_t longest_prompt) {
  EngineLimits limits = within_exchange(server, default_limits(server, longest_prompt));
  if (has_state_slots(server) && keeps_states(server.graph))
    limits.sequences = sequences_with_states(server, limits);
  return limits;
}

ServerMemory server_memory(const Plan& server, const EngineLimits& limits,
                           const Speculation& speculation) {
  std::optional<ServerMemory> tightest;
  std::int64_t block_bytes = 0;
  for (const StageFootprint& stage : stage_footprints(server, speculation.draft_tokens > 0)) {
    ServerMemory memory = stage_memory(server, stage, limits, speculation);
    block_bytes = std::max(block_bytes, memory.cache.block_bytes);
    if (!tightest || std::pair(memory.cache.blocks, memory.cache_bytes) <
                         std::pair(tightest->cache.blocks, tightest->cache_bytes))
      tightest = std::move(memory);
  }
  ServerMemory memory = tightest.value();
  memory.cache.block_bytes = block_bytes;
  memory.cache_tokens = tokens_of(memory.cache);
  // vLLM keeps one block as the filler of its tables.
  if (engine_of(server.target) == Engine::Vllm && memory.cache.blocks > 0) --memory.cache.blocks;
  return memory;
}

double largest_memory_share(const Plan& server, const EngineLimits& limits,
                            const Speculation& speculation) {
  double share = 1;
  for (const StageFootprint& stage : stage_footprints(server, speculation.draft_tokens > 0)) {
    share = std::min(share, cache_rule(server, stage, limits, speculation).largest_share());
  }
  return share;
}

}  // namespace tp_plan
