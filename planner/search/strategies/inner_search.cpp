#include "planner/search/strategies/inner_search.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

Plan widest_plan(const SearchRequest& request, const std::vector<int>& tp_axes, int micro_batch) {
  Layout layout{1, tp_axes};
  Workload workload = request.workload;
  layout.dp =
      std::clamp(workload.global_batch / micro_batch, 1, request.cluster.devices / layout.tp());
  layout.micro_batches =
      static_cast<int>(ceil_div(workload.global_batch, std::int64_t{layout.dp} * micro_batch));
  workload.global_batch = layout.micro_batches * layout.dp * micro_batch;
  return empty_plan(request.graph, request.cluster, request.target, workload, layout);
}

}  // namespace

InnerSearch::InnerSearch(const SearchRequest& request, const std::vector<int>& tp_axes,
                         int micro_batch)
    : InnerSearch(request, widest_plan(request, tp_axes, micro_batch)) {}

InnerSearch::InnerSearch(const SearchRequest& request, Plan plan)
    : request_(request), plan_(std::move(plan)) {
  Choices choices = list_choices(plan_, request.pins);
  if (choices.obstacle.empty()) {
    formulation_.emplace(plan_, request.pins, std::move(choices));
  } else {
    obstacle_ = fmt::format("at tp={}, {}", plan_.layout.tp(), choices.obstacle);
  }
}

std::vector<std::optional<bool>> InnerSearch::modes() const {
  if (request_.pins.sequence_parallel || plan_.layout.tp() == 1)
    return {request_.pins.sequence_parallel};
  if (request_.target->rules.any_layout) return {std::nullopt, false, true};
  const auto allows = [&](const char* word) {
    return target_allows(request_.target, &LayoutRules::sequence_parallel, word);
  };
  const bool can = allows("on") && request_.workload.seq_len % plan_.layout.tp() == 0;
  if (!can) return {false};
  // Experts under tp need sequence parallelism.
  return allows("off") && !plan_.graph.has_experts() ? std::vector<std::optional<bool>>{false, true}
                                                     : std::vector<std::optional<bool>>{true};
}

Solver& InnerSearch::solver(std::optional<bool> sequence_parallel) {
  const auto known = solvers_.find(sequence_parallel);
  if (known != solvers_.end()) return known->second;
  const auto free = solvers_.find(std::nullopt);
  return solvers_
      .try_emplace(sequence_parallel, formulation_->problem(sequence_parallel), kMaxBucketEntries,
                   free == solvers_.end() ? nullptr : &free->second)
      .first->second;
}

bool InnerSearch::exact() const {
  return std::ranges::all_of(solvers_, [](const auto& entry) { return entry.second.exact(); });
}

int micro_batch_of(const Layout& layout, const Workload& workload) {
  return static_cast<int>(ceil_div(workload.global_batch / layout.micro_batches, layout.dp));
}

void fail_unplannable(const std::string& obstacle) {
  throw InputError("no layout is possible: " + obstacle,
                   "pin less, or use fewer devices or a larger --global-batch");
}

}  // namespace tp_plan
