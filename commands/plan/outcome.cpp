#include "commands/plan/outcome.hpp"

#include "commands/plan/pools.hpp"
#include "planner/search/ranking.hpp"
#include "planner/search/serving/batches.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// The plan with the most spare memory, for a search that ranked nothing. The search only estimates
/// memory, so the smallest plan may turn out to fit when it is simulated.
Candidate roomiest_plan(const SearchRequest& request, const std::optional<Candidate>& riskier) {
  Candidate smallest = smallest_plan(request);
  const auto spare = [](const Candidate& each) {
    return each.prediction.fullest_stage().spare_bytes();
  };
  if (riskier && (!request.goal.admits(smallest.prediction) || spare(*riskier) >= spare(smallest)))
    return *riskier;
  return smallest;
}

PlanOutcome outcome_of(const SearchRequest& request, SearchResult result) {
  PlanOutcome outcome{std::move(result), std::nullopt,
                      request.cluster.devices + request.unfit_devices};
  SearchResult& found = outcome.search;
  if (!found.ranked.empty()) return outcome;
  Candidate roomiest = roomiest_plan(request, found.riskier);
  if (!request.goal.admits(roomiest.prediction)) {
    outcome.closest = std::move(roomiest);
    return outcome;
  }
  const Ranking order(request);
  if (found.riskier && order.score(*found.riskier) >= order.score(roomiest)) found.riskier.reset();
  found.ranked.push_back(std::move(roomiest));
  return outcome;
}

}  // namespace

std::vector<Candidate> PlanOutcome::ranking() const {
  std::vector<Candidate> plans = search.ranked;
  if (search.riskier && !plans.empty()) plans.insert(plans.begin() + 1, *search.riskier);
  return plans;
}

int PlanOutcome::idle_devices() const {
  int idle = devices - headline().plan.cluster.devices;
  for (const Candidate& pool : other_pools) idle -= pool.plan.cluster.devices;
  return idle;
}

std::optional<Candidate> fastest_fit(SearchRequest request) {
  request.candidates = 1;
  request.wants_front = false;
  SearchResult result = search(request);
  if (!result.ranked.empty()) return std::move(result.ranked[0]);
  if (result.solved == 0) return std::nullopt;  // the bound on memory ruled out every layout
  Candidate roomiest = roomiest_plan(request, result.riskier);
  if (!request.goal.admits(roomiest.prediction)) return std::nullopt;
  return roomiest;
}

PlanOutcome find_plan(const SearchRequest& request, const Reporter& reporter,
                      std::optional<SearchResult> known) {
  PlanOutcome outcome = outcome_of(request, known ? *std::move(known) : search(request, reporter));
  serve_in_pools(request, outcome, reporter);
  for (Candidate& ranked : outcome.search.ranked) {
    if (request.cluster.groups.empty() && ranked.plan.cluster.devices < request.cluster.devices)
      ranked.plan.offered_devices = request.cluster.devices;
  }
  const Plan& plan = outcome.headline().plan;
  if (const std::string cut = cut_scale_block(plan); !cut.empty())
    reporter.note(cut + "; software that keeps the checkpoint's scales will refuse this layout" +
                  (plan.graph.has_experts() ? ", and ep splits no matrix" : ""));
  if (plan.workload.inference)
    outcome.most_sequences = most_sequences(plan, request.pins.micro_batch);
  return outcome;
}

}  // namespace tp_plan
