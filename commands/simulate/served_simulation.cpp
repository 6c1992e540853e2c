#include "commands/simulate/served_simulation.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands/common/deployment_text.hpp"
#include "commands/plan/load/json.hpp"
#include "commands/plan/load/text.hpp"
#include "core/error.hpp"
#include "planner/lowering/lower.hpp"

namespace tp_plan {

Answer simulate_served(const ServingPlan& plan) {
  const ServingCandidate candidate{plan, predict_serving(plan)};
  const ServingPrediction& prediction = candidate.prediction;
  std::string text =
      fmt::format("{}, {}\n{}Load: {}\n\n", deployment_title(plan), describe_deployment(plan),
                  requests_text(plan), arrivals_text(plan.load));
  for (const Pool* pool : {&plan.decode, plan.prefill ? &*plan.prefill : nullptr}) {
    if (pool == nullptr) continue;
    if (const auto finding = simulate(lower(pool->server), pool->server.platform()).finding)
      return answer({{"error", finding->message}},
                    fmt::format("{}Failed the {} check: {}\n", text, name_of(finding->check),
                                finding->message),
                    false);
  }
  text +=
      "All communication is matched, nothing deadlocks, and no buffer is read unwritten, raced or "
      "overlaid.\n";
  if (!prediction.fits) {
    text += "It does not fit: a cache has no room for the longest request.\n";
  } else if (prediction.is_overloaded) {
    text += fmt::format("It is overloaded: it answers {} requests a second, so the queue grows.\n",
                        rate_text(prediction.stats.requests_per_s));
  } else if (candidate.fullness() > kHighestLoad) {
    text += fullness_text(candidate) + ".\n";
  } else {
    text += candidate.keeps() ? "It fits.\n"
                              : fmt::format("It fits, but misses its limits: {}.\n",
                                            latency_limits_text(plan.limits));
    text += "\n" + latencies_text(plan, prediction);
  }
  return answer(deployment_document(candidate), text + "\n" + engines_text(plan, prediction),
                candidate.keeps());
}

}  // namespace tp_plan
