#include "planner/search/capacity/server_catalog.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <exception>

#include "core/arithmetic.hpp"
#include "core/caller.hpp"
#include "core/error.hpp"
#include "planner/search/capacity/server_shapes.hpp"

namespace tp_plan {
namespace {

constexpr std::int64_t kLeanBudget = 2048;
constexpr int kMostSearchedSequences = 4096;
/// The largest share of the memory that the search gives an engine, in hundredths.
constexpr double kMostSharePercent = 95;

}  // namespace

std::int64_t serving_headroom(const Plan& server) {
  constexpr std::int64_t kLeastHeadroom = std::int64_t{512} << 20U;
  const std::int64_t memory = server.cluster.device.memory_bytes;
  if (server.headroom.is_stated()) return server.headroom.of(memory);
  return std::max(kLeastHeadroom, memory / 50);
}

std::int64_t free_bytes(const ServerMemory& memory) {
  return memory.device_bytes - memory.weight_bytes - memory.activation_bytes - memory.graph_bytes -
         memory.other_bytes - std::max<std::int64_t>(0, memory.cache_bytes);
}

const ServerCatalog::Lowered& ServerCatalog::lowered(const ServerShape& shape) {
  if (const auto known = lowered_.find(shape); known != lowered_.end()) return known->second;
  Plan plan = plans_.plan(shape);
  plan.headroom = request_.search.headroom;
  IterationCosts costs(plan, request_.speculation);
  std::optional<IterationCosts> plain;
  if (request_.speculation.draft_tokens > 0) plain.emplace(plan);
  const EngineLimits usual = usual_limits(plan, request_.load.longest_prompt());
  return lowered_.try_emplace(shape, std::move(plan), std::move(costs), std::move(plain), usual)
      .first->second;
}

/// Moves the engine's share of the memory, in hundredths, to the most that keeps the headroom.
void ServerCatalog::keep_headroom(TunedServer& server, bool may_grow) const {
  const Plan& plan = server.pool.server;
  EngineLimits& limits = server.pool.limits;
  const auto spare_percent = [&] {
    return 100 * static_cast<double>(free_bytes(server.memory) - serving_headroom(plan)) /
           static_cast<double>(server.memory.device_bytes);
  };
  while (may_grow || (spare_percent() < 0 && server.memory.cache_bytes > 0)) {
    const double percent = std::floor((100 * limits.memory_share) + spare_percent() + 1e-9);
    const double share = std::clamp(percent, 1.0, kMostSharePercent) / 100;
    if (share == limits.memory_share ||
        (may_grow && server.memory.cache_bytes <= 0 && share < limits.memory_share))
      return;
    limits.memory_share = share;
    server.memory = server_memory(plan, limits, request_.speculation);
    may_grow = false;
  }
}

const TunedServer* ServerCatalog::tuned(const ServerShape& shape, PoolRole role,
                                        EngineLimits limits) {
  const EnginePins& pins = request_.pins_of(role).engine;
  limits = with_pins(limits, pins);
  // Every sequence that runs needs its tokens in the budget.
  const int step_tokens = 1 + request_.speculation.draft_tokens;
  if (!pins.batched_tokens && pins.sequences)
    limits.batched_tokens =
        std::max(limits.batched_tokens, std::int64_t{limits.sequences} * step_tokens);
  if (!pins.sequences)
    limits.sequences = static_cast<int>(
        std::clamp<std::int64_t>(limits.batched_tokens / step_tokens, 1, limits.sequences));
  const std::tuple key(shape, role, limits.batched_tokens, limits.sequences, limits.memory_share);
  if (const auto known = tuned_.find(key); known != tuned_.end()) return &known->second;

  const Lowered& own = lowered(shape);
  const IterationCosts& costs =
      role == PoolRole::Prefill && own.plain_costs ? *own.plain_costs : own.costs;
  TunedServer server{
      role, {own.plan, 1, limits}, &costs, server_memory(own.plan, limits, request_.speculation)};
  if (!pins.memory_share && !request_.was_run())
    keep_headroom(server, limits.memory_share > own.usual.memory_share);
  server.has_usual_limits = server.pool.limits == with_pins(own.usual, pins);
  const Load& load = request_.load;
  if (server.memory.holds(role == PoolRole::Prefill ? load.longest_prompt()
                                                    : load.longest_request())) {
    const ServingSystem system = serving_system({server.pool, costs, server.memory}, {},
                                                request_.search.cluster, request_.speculation);
    server.curve.emplace(system, role, load);
  }
  return &tuned_.emplace(key, std::move(server)).first->second;
}

/// A small budget, a cap that is just above what the cache holds, and all the memory.
EngineLimits ServerCatalog::lean_limits(const TunedServer& usual) const {
  constexpr int kLeastCap = 16;
  const Load& load = request_.load;
  const BlockPool& cache = usual.memory.cache;
  const std::int64_t held =
      cache.blocks /
      std::max<std::int64_t>(1, cache.blocks_for(std::llround(static_cast<double>(load.input_len) *
                                                              (1 - load.shared_prefix)) +
                                                 (load.output_len / 2)));
  EngineLimits limits = usual.pool.limits;
  limits.sequences = kLeastCap;
  while (limits.sequences < std::min<std::int64_t>(2 * held, kMostSearchedSequences))
    limits.sequences *= 2;
  limits.batched_tokens =
      std::max<std::int64_t>(std::min(limits.batched_tokens, kLeanBudget), limits.sequences);
  limits.memory_share = 1;
  return limits;
}

const std::vector<const TunedServer*>& ServerCatalog::servers(PoolRole role) {
  std::vector<const TunedServer*>& all = by_role_.at(ordinal(role));
  if (!all.empty()) return all;
  std::exception_ptr refusal;
  for (const ServerShape& shape : server_shapes(request_, role, plans_)) {
    check_interrupt();
    try {
      const Lowered& own = lowered(shape);
      if (const std::string rule = role_obstacle(own.plan, role, request_.speculation);
          !rule.empty() && !request_.was_run())
        throw InputError(
            fmt::format("{} cannot launch this server: {}", own.plan.target->label(), rule),
            "pin less, or use another --target");
      const TunedServer* usual = tuned(shape, role, own.usual);
      all.push_back(usual);
      // Smaller chunks help a prefill server only where they keep several stages or ranks busy.
      const bool is_plain_reader = role == PoolRole::Prefill && shape.pp * shape.dp == 1;
      if (request_.was_run() || (is_plain_reader && usual->curve)) continue;
      const TunedServer* lean = tuned(shape, role, lean_limits(*usual));
      if (lean->pool.limits != usual->pool.limits) all.push_back(lean);
      if (role != PoolRole::Both || !own.plan.target->traits.mixes_prompts) continue;
      const TunedServer* fine = retuned(*lean, kFineBudget, lean->pool.limits.sequences);
      if (fine->pool.limits.batched_tokens < lean->pool.limits.batched_tokens) all.push_back(fine);
    } catch (const InputError&) {
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (all.empty()) std::rethrow_exception(refusal);
  return all;
}

const TunedServer* ServerCatalog::retuned(const TunedServer& server, std::int64_t batched_tokens,
                                          int sequences) {
  constexpr std::int64_t kLeastBudget = 256;
  constexpr std::int64_t kMostBudget = 32768;
  EngineLimits limits = server.pool.limits;
  if (batched_tokens != limits.batched_tokens)
    limits.batched_tokens = std::clamp(batched_tokens, kLeastBudget, kMostBudget);
  limits.sequences = std::clamp(sequences, 1, kMostSearchedSequences);
  if (limits == server.pool.limits) return &server;
  if (!server.has_usual_limits) limits.memory_share = 1;
  return tuned(server.shape(), server.role, limits);
}

}  // namespace tp_plan
