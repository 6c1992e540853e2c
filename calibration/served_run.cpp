#include "calibration/served_run.hpp"

#include <algorithm>
#include <utility>

#include "planner/search/scopes.hpp"

namespace tp_plan {

ServedRun::ServedRun(ServingPlan plan)
    : plan_(std::move(plan)), decode_(lower_pool(plan_.decode, plan_.speculation)) {
  if (plan_.prefill) prefill_.emplace(lower_pool(*plan_.prefill, {}));
}

ServedRun::Lowered ServedRun::lower_pool(const Pool& pool, const Speculation& speculation) {
  ServerMemory memory = server_memory(pool.server, pool.limits, plan_.speculation);
  const Load& load = plan_.load;
  if (!memory.holds(&pool == &plan_.decode ? load.longest_request() : load.longest_prompt())) {
    fits_ = false;
    memory.cache.blocks = pool.limits.sequences * memory.cache.blocks_for(load.longest_request());
  }
  return {IterationCosts(pool.server, speculation), std::move(memory)};
}

ServingPrediction ServedRun::predict() const {
  return predict(plan_.cluster, plan_.decode.server.target);
}

ServingPrediction ServedRun::predict(const Cluster& cluster, const SharedTarget& target) const {
  const auto repriced = [&](const Lowered& lowered, const Pool& pool) {
    return IterationCosts(lowered.costs, on_same_hosts(cluster, pool.server.layout.devices()),
                          target);
  };
  const IterationCosts decode = repriced(decode_, plan_.decode);
  std::optional<IterationCosts> prefill_costs;
  std::optional<PricedPool> prefill;
  if (prefill_ && plan_.prefill)
    prefill.emplace(*plan_.prefill, prefill_costs.emplace(repriced(*prefill_, *plan_.prefill)),
                    prefill_->memory);
  return predict_load({plan_.decode, decode, decode_.memory}, prefill, cluster, plan_.load,
                      plan_.speculation);
}

Observed served_figures(const ServingPrediction& prediction) {
  const LoadStats& stats = prediction.stats;
  Observed figures{.first_token_s = stats.first_token.mean_s, .tokens_per_s = stats.tokens_per_s};
  if (!stats.token.seconds.empty()) figures.token_s = stats.token.mean_s;
  return figures;
}

}  // namespace tp_plan
