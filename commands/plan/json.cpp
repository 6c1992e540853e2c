#include "commands/plan/json.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands/common/candidate_json.hpp"
#include "commands/common/explanation.hpp"
#include "commands/plan/pools.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan {
namespace {

Json operators_json(const Plan& plan) {
  const auto exchange_json = [](const Exchange& exchange) {
    return Json{{"phase", exchange.pass == Pass::Training ? name_of(exchange.phase)
                                                          : name_of(exchange.pass)},
                {"kind", exchange.kind},
                {"over", exchange.over},
                {"bytes", exchange.bytes},
                {"calls", exchange.calls}};
  };
  Json operators = Json::array();
  for (const BlockLines& block : explain(plan)) {
    for (const OperatorLine& line : block.operators) {
      std::vector<Exchange> exchanges;
      for (const auto& [input, moves] : line.before)
        exchanges.insert(exchanges.end(), moves.begin(), moves.end());
      exchanges.insert(exchanges.end(), line.after.begin(), line.after.end());
      operators.push_back({{"name", block.name + "." + line.name},
                           {"strategy", line.strategy},
                           {"output", line.output},
                           {"collectives", list_of(exchanges, exchange_json)}});
    }
  }
  return operators;
}

/// Adds the pools, and replaces the batch and the times with those of all pools together.
void add_pools(const PlanOutcome& outcome, Json& document) {
  const auto add = [&](const Candidate& pool) {
    document["pools"].emplace_back(candidate_document(pool))["cluster"] = pool.plan.cluster.name;
  };
  add(outcome.headline());
  std::ranges::for_each(outcome.other_pools, add);
  const PoolTotals totals = pool_totals(outcome);
  document["batch"] = totals.batch;
  document["prediction"].update({{"first_token_s", totals.first_token_s},
                                 {"token_s", totals.token_s},
                                 {"total_s", totals.total_s},
                                 {"tokens_per_s", totals.tokens_per_s},
                                 {"devices", outcome.devices - outcome.idle_devices()}});
}

}  // namespace

Json plan_document(const PlanOutcome& outcome) {
  const Candidate& headline = outcome.headline();
  Json document = candidate_document(headline);
  document["workload"] = workload_json(headline.plan.workload, headline.plan.target);
  document["cluster"] = headline.plan.cluster.name;
  document["idle_devices"] = outcome.idle_devices();
  if (!outcome.idle_reason.empty()) document["idle_reason"] = outcome.idle_reason;
  const std::vector<Candidate> plans = outcome.ranking();
  const std::span ranked(plans);
  document["alternatives"] = list_of(ranked.subspan(ranked.empty() ? 0 : 1), candidate_document);
  if (headline.plan.workload.inference) {
    document["most_sequences"] = outcome.most_sequences;
    document["front"] = list_of(outcome.search.front, candidate_document);
  }
  document["exact"] = outcome.search.exact;
  document["operators"] = operators_json(headline.plan);
  if (!outcome.other_pools.empty()) add_pools(outcome, document);
  if (outcome.closest || !outcome.remedies.empty()) {
    document["remedies"] = list_of(outcome.remedies, [](const Remedy& remedy) {
      Json entry = {{"change", remedy.change},
                    {"command", remedy.command.empty() ? Json() : Json(remedy.command)}};
      if (!remedy.cost.empty()) entry["cost"] = remedy.cost;
      entry.update(candidate_document(remedy.best));
      return entry;
    });
  }
  return document;
}

}  // namespace tp_plan
