#include "commands/plan/load/json.hpp"

#include <nlohmann/json.hpp>
#include <span>

#include "commands/common/candidate_json.hpp"
#include "commands/common/serving_json.hpp"
#include "planner/plan_file.hpp"
#include "planner/search/capacity/front.hpp"

namespace tp_plan {
namespace {

Json degrees_json(const Layout& layout, int replicas) {
  return {{"dp", layout.dp * replicas},
          {"tp", layout.tp()},
          {"pp", layout.pp},
          {"ep", layout.ep},
          {"expert_tp", layout.expert_tp}};
}

Json pool_layout_json(const Pool& pool) {
  Json all = {{"replicas", pool.replicas}};
  all.update(degrees_json(pool.server.layout, 1));
  return all;
}

Json engine_json(const EngineLimits& limits) {
  return {{"max_batched_tokens", limits.batched_tokens},
          {"max_sequences", limits.sequences},
          {"memory_share", limits.memory_share}};
}

Json load_workload_json(const ServingPlan& plan) {
  const Plan& server = plan.decode.server;
  const Load& load = plan.load;
  Json all = workload_json(server.workload, server.target);
  all.erase("batch");
  all.update({{"task", "serve"},
              {"arrivals", name_of(load.arrivals)},
              {"length_spread", load.length_spread},
              {"shared_prefix", load.shared_prefix}});
  if (load.arrivals == Arrivals::Closed) all["concurrency"] = load.users;
  if (load.is_open() && load.rate > 0) all["request_rate"] = load.rate;
  if (load.requests > 0) all["requests"] = load.requests;
  if (plan.speculation.draft_tokens > 0)
    all.update({{"draft_tokens", plan.speculation.draft_tokens},
                {"acceptance", plan.speculation.acceptance}});
  return all;
}

Json load_sweep_json(const LoadSweepPoint& point, std::optional<double> price) {
  Json node = {{"devices", point.devices}};
  if (point.obstacle.empty() && point.best) {
    node.update(deployment_document(*point.best, price));
  } else {
    node["error"] = point.obstacle;
  }
  return node;
}

}  // namespace

double cost_of_million(const ServingCandidate& candidate, double price) {
  return price / 3600 / device_tokens_per_s(candidate) * 1e6;
}

Json deployment_document(const ServingCandidate& candidate, std::optional<double> price) {
  const auto& [plan, prediction, binding] = candidate;
  Json all = {{"layout", degrees_json(plan.decode.server.layout, plan.decode.replicas)},
              {"disaggregated", plan.prefill.has_value()},
              {"replicas", plan.decode.replicas},
              {"settings", engine_json(plan.decode.limits)}};
  bool is_near = free_bytes(prediction.memory) < serving_headroom(plan.decode.server);
  if (plan.prefill && prediction.prefill_memory) {
    all["layout"] = {{"prefill", pool_layout_json(*plan.prefill)},
                     {"decode", pool_layout_json(plan.decode)}};
    all["prefill_settings"] = engine_json(plan.prefill->limits);
    is_near =
        is_near || free_bytes(*prediction.prefill_memory) < serving_headroom(plan.prefill->server);
  }
  all["prediction"] = serving_prediction_json(plan, prediction);
  all["prediction"]["near_limit"] = prediction.fits && is_near;
  all["keeps_limits"] = candidate.keeps();
  all["binding"] = binding ? Json(name_of(*binding)) : Json();
  if (!prediction.fits) return all;
  all["user_tokens_per_s"] = user_tokens_per_s(prediction);
  all["device_tokens_per_s"] = device_tokens_per_s(candidate);
  if (price) all["cost_per_million_tokens"] = cost_of_million(candidate, *price);
  return all;
}

Json load_document(const LoadOutcome& outcome) {
  const ServingCandidate& headline = outcome.headline();
  const auto priced = [&](const ServingCandidate& each) {
    return deployment_document(each, outcome.price);
  };
  Json document = priced(headline);
  document["workload"] = load_workload_json(headline.plan);
  document["cluster"] = headline.plan.cluster.name;
  document["idle_devices"] = outcome.devices - headline.plan.devices();
  document["alternatives"] = list_of(std::span(outcome.ranked).subspan(1), priced);
  if (outcome.other_way) document["alternatives"].push_back(priced(*outcome.other_way));
  document["front"] = list_of(outcome.front, [&](const ServingCandidate& each) {
    Json point = {{"concurrency", each.plan.load.users}};
    point.update(priced(each));
    return point;
  });
  for (const ServingCandidate& each : outcome.other_kinds)
    document["other_kinds"].emplace_back(priced(each))["cluster"] = each.plan.cluster.name;
  if (outcome.asks_fewest)
    document["fewest_devices"] = outcome.is_yes() ? Json(headline.plan.devices()) : Json();
  if (outcome.fewest_of_other_way)
    document["fewest_devices_of_other_way"] = *outcome.fewest_of_other_way;
  for (const LoadSweepPoint& point : outcome.sweep)
    document["sweep"].push_back(load_sweep_json(point, outcome.price));
  if (outcome.is_yes()) return document;
  document["remedies"] = list_of(outcome.remedies, [&](const LoadRemedy& remedy) {
    Json entry = {{"change", remedy.change},
                  {"command", remedy.command.empty() ? Json() : Json(remedy.command)}};
    entry.update(priced(remedy.best));
    return entry;
  });
  return document;
}

}  // namespace tp_plan
