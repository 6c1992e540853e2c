#include "planner/search/search.hpp"

#include "planner/lowering/lower.hpp"
#include "planner/measured_plans.hpp"
#include "planner/sample_lengths.hpp"
#include "planner/search/ranking.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/serving/search.hpp"
#include "planner/search/stage_memories.hpp"
#include "planner/search/training/training_search.hpp"

namespace tp_plan {

void time_usual_step(const Plan& plan, Prediction& prediction) {
  if (!plan.workload.is_padded()) return;
  Prediction usual =
      predict(lower(at_usual_length(plan), {.labels_operators = false}), plan.platform());
  usual.fits = prediction.fits;
  usual.capacity_bytes = prediction.capacity_bytes;
  usual.stages = std::move(prediction.stages);
  prediction = std::move(usual);
}

namespace {

Candidate as_candidate(Plan plan, Prediction prediction, const Headroom& headroom) {
  if (headroom.is_stated()) plan.headroom = headroom;
  prediction.headroom = plan.headroom;
  apply_measurements(plan, prediction);
  return {std::move(plan), std::move(prediction)};
}

void search_into(Ranking& ranking, const SearchRequest& request, SearchResult& result,
                 const Reporter& reporter) {
  const std::vector<Scope> scopes = scopes_of(request);
  if (request.workload.inference) {
    search_serving(scopes, ranking, result, reporter);
  } else {
    const auto visit = [&](const Scope& scope) {
      search_training(scope, ranking, result, reporter);
    };
    for_each_scope(scopes, visit);
    if (ranking.turn_to_riskier()) for_each_scope(scopes, visit);
  }
}

/// Adds a plan that has been measured. It is searched in a ranking of its own, so that other plans
/// cannot prune it by its predicted bounds.
void add_measured_plan(const SearchRequest& pinned, Ranking& ranking) {
  try {
    Ranking own(pinned);
    SearchResult found;
    search_into(own, pinned, found, {});
    std::move(own).move_into(found);
    for (Candidate& candidate : found.ranked) ranking.add(std::move(candidate));
    ranking.add(smallest_plan(pinned));  // it may have run although it seems not to fit
  } catch (const InputError&) {
    return;  // it ran on more devices, or today's target cannot launch it
  }
}

}  // namespace

Candidate evaluate(Plan plan, const Headroom& headroom) {
  Prediction prediction = predict(lower(plan, {.labels_operators = false}), plan.platform());
  time_usual_step(plan, prediction);
  return as_candidate(std::move(plan), std::move(prediction), headroom);
}

Candidate evaluate_memory(const Plan& plan, StageMemories& memories, const Headroom& headroom) {
  // A plan that has run fits, whatever is predicted of it.
  return plan.cluster.measured ? evaluate(plan, headroom)
                               : as_candidate(plan, memories.all(), headroom);
}

SearchResult search(const SearchRequest& request, const Reporter& reporter) {
  Ranking ranking(request);
  SearchResult result;
  for (const SearchRequest& pinned : measured_requests(request)) add_measured_plan(pinned, ranking);
  search_into(ranking, request, result, reporter);
  std::move(ranking).move_into(result);
  return result;
}

}  // namespace tp_plan
