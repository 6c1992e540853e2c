#include "commands/plan/pools.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "commands/common/metrics.hpp"
#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

struct GpuKindPool {
  SearchRequest request;
  SearchResult found{};

  [[nodiscard]] double rate() const {
    return throughput(found.ranked[0].plan, found.ranked[0].prediction.step_time_s);
  }
};

/// Drops the pools that have no plan, and puts the fastest first.
void plan_pools(std::vector<GpuKindPool>& pools, const Reporter& reporter) {
  for (GpuKindPool& pool : pools) {
    reporter.progress("planning a pool of " + pool.request.cluster.name);
    try {
      pool.found = pool.request.workload.global_batch > 0 ? search(pool.request) : SearchResult{};
    } catch (const InputError&) {
      pool.found = {};  // the pins ask for more than this group has
    }
  }
  std::erase_if(pools, [](const GpuKindPool& pool) { return pool.found.ranked.empty(); });
  std::ranges::stable_sort(pools, std::greater<>(), &GpuKindPool::rate);
}

/// Divides the batch among the pools in proportion to `weight`. The first pool takes what rounding
/// leaves.
template <class Weight>
void share_out(int batch, std::vector<GpuKindPool>& pools, const Weight& weight) {
  double total = 0;
  for (const GpuKindPool& pool : pools) total += std::invoke(weight, pool);
  int left = batch;
  for (GpuKindPool& pool : pools) {
    left -= pool.request.workload.global_batch =
        static_cast<int>(std::floor(batch * std::invoke(weight, pool) / total));
  }
  pools[0].request.workload.global_batch += left;
}

/// A pool's speed depends on its batch, so the shares are corrected a few times.
void share_batch(int batch, std::vector<GpuKindPool>& pools, const Reporter& reporter) {
  constexpr int kCorrections = 2;
  share_out(batch, pools, [](const GpuKindPool& pool) {
    return pool.request.cluster.devices * pool.request.cluster.device.memory_bandwidth;
  });
  plan_pools(pools, reporter);
  for (int round = 0; round < kCorrections && pools.size() > 1; ++round) {
    share_out(batch, pools, &GpuKindPool::rate);
    plan_pools(pools, reporter);
  }
}

}  // namespace

void serve_in_pools(const SearchRequest& request, PlanOutcome& outcome, const Reporter& reporter) {
  const ServingGoal& goal = request.goal;
  if (!request.workload.inference || !request.may_idle || request.pins.dp ||
      (goal.searches_batch && goal.objective == Objective::Latency))
    return;
  std::vector<GpuKindPool> pools;
  for (const std::vector<int>& kind : gpu_kinds(request.cluster))
    pools.emplace_back(on_groups(request, kind));
  if (pools.empty()) return;
  const int batch = request.workload.global_batch;
  if (goal.searches_batch) {
    plan_pools(pools, reporter);
  } else {
    share_batch(batch, pools, reporter);
  }
  if (pools.size() < 2) return;

  PlanOutcome pooled{std::move(pools[0].found), std::nullopt, outcome.devices};
  for (int index = 1; index < length(pools); ++index)
    pooled.other_pools.push_back(std::move(pools[index].found.ranked[0]));
  const PoolTotals ours = pool_totals(pooled);
  if (!goal.searches_batch && ours.batch != batch) return;
  const Candidate& single = outcome.headline();
  if (outcome.closest || is_near_limit(single.plan, single.prediction) ||
      (goal.searches_batch ? ours.tokens_per_s > pool_totals(outcome).tokens_per_s
                           : ours.total_s < single.prediction.step_time_s))
    outcome = std::move(pooled);
}

PoolTotals pool_totals(const PlanOutcome& outcome) {
  PoolTotals totals;
  const auto add = [&](const Candidate& pool) {
    const Prediction& prediction = pool.prediction;
    totals.batch += pool.plan.workload.global_batch;
    totals.tokens_per_s += throughput(pool.plan, prediction.step_time_s);
    totals.first_token_s = std::max(totals.first_token_s, prediction.generation->first_token_s);
    totals.token_s = std::max(totals.token_s, prediction.generation->token_s);
    totals.total_s = std::max(totals.total_s, prediction.step_time_s);
  };
  add(outcome.headline());
  std::ranges::for_each(outcome.other_pools, add);
  return totals;
}

}  // namespace tp_plan
