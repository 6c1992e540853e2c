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

/// Gives the grid that exchange of cp and that mesh of experts. Returns whether a stage holds it.
bool take_form(Layout& grid, const Layout& form) {
  grid.cp_exchange = form.cp_exchange;
  grid.ep = form.ep;
  grid.expert_tp = form.expert_tp;
  return grid.stage_size() % (grid.ep * grid.expert_tp) == 0;
}

}  // namespace

void GridSearch::add_node(Bound bound, Layouts layouts, const Floor& floor,
                          const std::function<void()>& node) {
  nodes_.add_rising(bound, {}, [=, this] { return bounds_.least(layouts, floor); }, node);
}

void GridSearch::add_node(Bound bound, Layouts layouts, const Floor& floor, const Rest& rest,
                          const std::function<void()>& node) {
  if (!has_floors_ || !request_.graph.has_experts()) {
    add_node(bound, layouts, floor, node);
    return;
  }
  add_node(bound, layouts, floor, [=, this] {
    nodes_.add_rising(
        Bound::Experts, {}, [=, this] { return bounds_.least_with_experts(layouts, floor, rest); },
        node);
  });
}

void GridSearch::add_contexts(const std::shared_ptr<Variant>& variant, Layouts layouts) {
  variant->redundancy = recompute_.redundancy_of(*variant);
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
    contexts->by_cp[1] = context_of(variant);
    for (Layouts rest = layouts; !rest.empty(); rest = rest.subspan(first_cp(rest).size()))
      add_cp(contexts, first_cp(rest), 1);
  }
}

void GridSearch::add_grids(const std::shared_ptr<Variant>& variant, Layouts layouts,
                           const ExpertDemand& experts) {
  const LayerWork total = total_of(*variant);
  for (Layout grid : layouts) {
    if (!take_form(grid, variant->layout)) continue;
    const double hidden_s = grid.micro_batches > 1 ? total.hidden_s : 0;
    const Floor floor{(total.seconds() - hidden_s) * grid.cp,
                      variant->redundancy,
                      experts,
                      kFloorMargin * total.repeated_s * grid.cp,
                      hidden_s * grid.cp,
                      total.all_host_waits_s * grid.cp,
                      variant.get()};
    nodes_.add(Bound::Grid, bounds_.least({&grid, 1}, floor),
               PlanKind(grid, variant->strategies->sequence_parallel), [=, this] {
                 nodes_.claim(Bound::Arithmetic, arithmetic_seconds(grid));
                 pipelines_.add_arrangements(variant, grid, floor);
               });
  }
}

LayerWork GridSearch::total_of(Variant& variant) {
  return variant.work(hardware_.strongest()).total();
}

Rest GridSearch::rest_of(Variant& variant) {
  const LayerWork total = total_of(variant);
  const ExpertDemand& local = experts_.local(variant.layout, variant.strategies->micro_batch);
  const int cp = variant.layout.cp;
  return {(total.seconds() - total.all_host_waits_s - local.seconds) * cp,
          std::max(0.0, total.repeated_s - local.forward_s) * cp, variant.redundancy};
}

double GridSearch::least_work_s(Variant& variant) {
  if (!request_.graph.has_experts()) return total_of(variant).seconds() * variant.layout.cp;
  const double rest_s = rest_of(variant).work_s / variant.layout.cp;
  double least_s = INFINITY;
  for (const ExpertDemand& experts : expert_demands(variant))
    least_s = std::min(least_s, experts.beside(rest_s));
  return least_s * variant.layout.cp;
}

std::shared_ptr<Variant> GridSearch::form_of(const std::shared_ptr<Variant>& variant,
                                             const Layout& layout) {
  std::shared_ptr<Variant>& form = forms_[{variant->strategies.get(), layout.cp, layout.cp_exchange,
                                           layout.ep, layout.expert_tp}];
  if (form) return form;
  form = std::make_shared<Variant>(variant->strategies, layout);
  form->redundancy = variant->redundancy;
  return form;
}

const std::vector<ExpertDemand>& GridSearch::expert_demands(const Variant& variant) {
  Layout layout = variant.layout;
  const auto [known, is_new] =
      expert_demands_.try_emplace({layout.tp(), layout.cp, variant.strategies->micro_batch});
  std::vector<ExpertDemand>& all = known->second;
  if (!is_new) return all;
  const int replica = layout.cp * layout.tp();
  const std::set<int>& sizes = stage_sizes_.at(layout.tp());
  std::set<std::pair<int, int>> seen;
  for (const int size : sizes | std::views::reverse) {
    const auto is_multiple = [&](int other) { return other > size && other % size == 0; };
    if (size % replica != 0 || std::ranges::any_of(sizes, is_multiple)) continue;
    layout.dp = size / replica;
    for (const ExpertDemand& own : experts_.demands(layout, variant.strategies->micro_batch)) {
      if (seen.emplace(own.ep, own.expert_tp).second) all.push_back(own);
    }
  }
  return all;
}

void GridSearch::add_cp(const std::shared_ptr<Contexts>& contexts, Layouts layouts, int known) {
  const Context& divisor = contexts->by_cp.at(known);
  const double floor_s = divisor.work_s * (has_floors_ ? kFloorMargin : kLooseFloorMargin);
  add_node(Bound::Context, layouts,
           {.work_s = floor_s,
            .redundancy = divisor.rest.redundancy,
            .repeated_s = kFloorMargin * divisor.rest.repeated_s},
           divisor.rest, [=, this] {
             const int cp = known * divisors(layouts[0].cp / known)[1];
             const Context& context = context_at(*contexts, cp, known);
             if (cp < layouts[0].cp)
               add_cp(contexts, layouts, cp);
             else if (context.variant)
               add_expert_meshes(context.variant, layouts);
           });
}

GridSearch::Context GridSearch::context_of(const std::shared_ptr<Variant>& variant) {
  return {variant, least_work_s(*variant), rest_of(*variant)};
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
    return entry->second = {nullptr, contexts.by_cp.at(divisor).work_s,
                            contexts.by_cp.at(divisor).rest};
  return entry->second = context_of(variant);
}

/// Whether the target takes the mesh of experts on any of the grids, which saves profiling it if
/// not.
bool GridSearch::can_launch(Layouts layouts, const Layout& mesh, bool sequence_parallel) const {
  const auto is_taken = [&](const Layout& arranged) {
    return launch_rule_against(arranged, sequence_parallel, request_).empty();
  };
  return request_.target->rules.any_layout || std::ranges::any_of(layouts, [&](Layout grid) {
           return take_form(grid, mesh) &&
                  std::ranges::any_of(replica_arrangements(grid, request_), is_taken);
         });
}

void GridSearch::add_expert_meshes(const std::shared_ptr<Variant>& variant, Layouts layouts) {
  if (!request_.graph.has_experts()) {
    add_grids(variant, layouts);
    return;
  }
  const Rest rest = rest_of(*variant);
  for (const ExpertDemand& experts : expert_demands(*variant)) {
    Layout mesh = variant->layout;
    mesh.ep = experts.ep;
    mesh.expert_tp = experts.expert_tp;
    add_node(Bound::Experts, layouts, rest.beside(experts, mesh.cp), [=, this] {
      if (!can_launch(layouts, mesh, variant->strategies->sequence_parallel)) return;
      add_grids(mesh.ep * mesh.expert_tp == 1 ? variant : form_of(variant, mesh), layouts, experts);
    });
  }
}

double GridSearch::arithmetic_seconds(const Layout& layout) const {
  const double work_s = recompute_.sample_seconds() * micro_batch_of(layout, request_.workload) /
                        (layout.tp() * layout.cp);
  return least_step_seconds(layout, work_s, fill_);
}

}  // namespace tp_plan
