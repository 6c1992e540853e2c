#include "planner/search/training/grid_search.hpp"

#include <algorithm>
#include <ranges>

#include "core/arithmetic.hpp"
#include "planner/obstacles.hpp"
#include "planner/search/strategies/inner_search.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The margin used without floors, as on CPUs, whose caches can favour small pieces of work far
/// more than a GPU's waves do.
constexpr double kLooseFloorMargin = 0.5;

/// The leading layouts that have the same cp as the first.
Layouts first_cp(Layouts layouts) {
  return {layouts.begin(), std::ranges::upper_bound(layouts, layouts[0].cp, {}, &Layout::cp)};
}

}  // namespace

void GridSearch::add_node(Bound bound, Layouts layouts, double work_s,
                          const std::function<void()>& node,
                          const std::optional<ExpertDemand>& experts) {
  nodes_.add(bound, bounds_.least(layouts, work_s, experts), {}, [=, this] {
    if (nodes_.is_possible(bounds_.least(layouts, work_s, experts))) node();
  });
}

void GridSearch::add_contexts(const std::shared_ptr<Variant>& variant, Layouts layouts) {
  if (layouts[0].cp == 1) {
    add_expert_meshes(variant, first_cp(layouts));
    layouts = layouts.subspan(first_cp(layouts).size());
  }
  for (const ContextExchange exchange : {ContextExchange::AllToAll, ContextExchange::Ring}) {
    if (request_.pins.cp_exchange.value_or(exchange) != exchange ||
        (!request_.pins.cp_exchange && !request_.pins.was_run &&
         !target_allows(request_.target, &LayoutRules::cp_exchanges, name_of(exchange))))
      continue;
    const auto contexts = std::make_shared<Contexts>(exchange);
    contexts->by_cp[1] = {variant, least_work_s(*variant)};
    for (Layouts rest = layouts; !rest.empty(); rest = rest.subspan(first_cp(rest).size()))
      add_cp(contexts, first_cp(rest), 1);
  }
}

void GridSearch::add_grids(const std::shared_ptr<Variant>& variant, Layouts layouts,
                           const ExpertDemand& experts) {
  const LayerWork total = total_of(*variant);
  for (Layout grid : layouts) {
    grid.cp_exchange = variant->layout.cp_exchange;
    grid.ep = variant->layout.ep;
    grid.expert_tp = variant->layout.expert_tp;
    if (grid.stage_size() % (grid.ep * grid.expert_tp) != 0) continue;
    const double least_s = total.seconds() - (grid.micro_batches > 1 ? total.hidden_s : 0);
    nodes_.add(Bound::Grid, bounds_.least({&grid, 1}, least_s * grid.cp, experts),
               PlanKind(grid, variant->sequence_parallel),
               [=, this, demand = bounds_.demand_of(grid, total.seconds(), experts)] {
                 nodes_.claim(Bound::Arithmetic, arithmetic_seconds(grid));
                 pipelines_.add_arrangements(variant, grid, demand);
               });
  }
}

LayerWork GridSearch::total_of(Variant& variant) {
  return variant.work(hardware_.strongest()).total();
}

double GridSearch::rest_of(Variant& variant) {
  const LayerWork total = total_of(variant);
  return total.seconds() - total.all_host_waits_s -
         experts_.local(variant.layout, variant.solved->micro_batch()).seconds;
}

double GridSearch::least_work_s(Variant& variant) {
  if (!request_.graph.has_experts()) return total_of(variant).seconds() * variant.layout.cp;
  const double rest_s = rest_of(variant);
  double least_s = INFINITY;
  for (const ExpertDemand& experts : expert_demands(variant))
    least_s = std::min(least_s, experts.beside(rest_s));
  return least_s * variant.layout.cp;
}

std::shared_ptr<Variant> GridSearch::form_of(const std::shared_ptr<Variant>& variant,
                                             const Layout& layout) {
  std::shared_ptr<Variant>& form =
      forms_[{variant->solved.get(), layout.cp, layout.cp_exchange, layout.ep, layout.expert_tp}];
  if (!form) form = std::make_shared<Variant>(*variant, layout);
  return form;
}

const std::vector<ExpertDemand>& GridSearch::expert_demands(const Variant& variant) {
  Layout layout = variant.layout;
  const auto [known, is_new] =
      expert_demands_.try_emplace({layout.tp(), layout.cp, variant.solved->micro_batch()});
  std::vector<ExpertDemand>& all = known->second;
  if (!is_new) return all;
  const int replica = layout.cp * layout.tp();
  const std::set<int>& sizes = stage_sizes_.at(layout.tp());
  std::set<std::pair<int, int>> seen;
  for (const int size : sizes | std::views::reverse) {
    const auto is_multiple = [&](int other) { return other > size && other % size == 0; };
    if (size % replica != 0 || std::ranges::any_of(sizes, is_multiple)) continue;
    layout.dp = size / replica;
    for (const ExpertDemand& own : experts_.demands(layout, variant.solved->micro_batch())) {
      if (seen.emplace(own.ep, own.expert_tp).second) all.push_back(own);
    }
  }
  return all;
}

void GridSearch::add_cp(const std::shared_ptr<Contexts>& contexts, Layouts layouts, int known) {
  const double floor_s =
      contexts->by_cp.at(known).work_s * (has_floors_ ? kFloorMargin : kLooseFloorMargin);
  add_node(Bound::Context, layouts, floor_s, [=, this] {
    const int cp = known * divisors(layouts[0].cp / known)[1];
    const Context& context = context_at(*contexts, cp, known);
    if (cp < layouts[0].cp)
      add_cp(contexts, layouts, cp);
    else if (context.variant)
      add_expert_meshes(context.variant, layouts);
  });
}

const GridSearch::Context& GridSearch::context_at(Contexts& contexts, int cp, int divisor) {
  const auto [entry, is_new] = contexts.by_cp.try_emplace(cp);
  if (!is_new) return entry->second;
  const std::shared_ptr<Variant>& whole = contexts.by_cp.at(1).variant;
  Layout layout = whole->layout;
  layout.cp = cp;
  layout.cp_exchange = contexts.exchange;
  const std::shared_ptr<Variant> variant = form_of(whole, layout);
  if (!plan_obstacle(variant->work(hardware_.strongest()).plan()).empty())
    return entry->second = {nullptr, contexts.by_cp.at(divisor).work_s};
  return entry->second = {variant, least_work_s(*variant)};
}

void GridSearch::add_expert_meshes(const std::shared_ptr<Variant>& variant, Layouts layouts) {
  if (!request_.graph.has_experts()) {
    add_grids(variant, layouts);
    return;
  }
  const double rest_s = rest_of(*variant);
  for (const ExpertDemand& experts : expert_demands(*variant)) {
    Layout mesh = variant->layout;
    mesh.ep = experts.ep;
    mesh.expert_tp = experts.expert_tp;
    add_node(
        Bound::Experts, layouts, kFloorMargin * experts.beside(rest_s) * mesh.cp,
        [=, this] {
          add_grids(mesh.ep * mesh.expert_tp == 1 ? variant : form_of(variant, mesh), layouts,
                    experts);
        },
        experts);
  }
}

double GridSearch::arithmetic_seconds(const Layout& layout) const {
  const double work_s = recompute_.sample_seconds() * micro_batch_of(layout, request_.workload) /
                        (layout.tp() * layout.cp);
  return least_step_seconds(layout, work_s, fill_);
}

}  // namespace tp_plan
