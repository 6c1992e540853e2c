#include "planner/search/training/pipeline_search.hpp"

#include <algorithm>
#include <functional>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/search/training/whole_layers.hpp"

namespace tp_plan {
namespace {

/// The demand if every pass had a partner.
Demand paired(Demand demand, const ModelTimes& model) {
  demand.hidden_s = model.work.hidden_s;
  demand.work_s -= demand.hidden_s;
  return demand;
}

}  // namespace

struct PipelineSearch::Waiting {
  double bound_s;
  int order;  // ties go to the schedule that was listed first
  ScheduleChoice choice;
  Overlap overlap;
  // The bound is tightened by these two, but only while it is the lowest.
  bool has_divided = false;
  bool has_whole_layers = false;

  friend bool operator>(const Waiting& one, const Waiting& other) {
    return std::pair(one.bound_s, one.order) > std::pair(other.bound_s, other.order);
  }
};

struct PipelineSearch::Schedules {
  CutSearch::Shared arranged;
  StateProfiles::Known* states;
  ModelTimes model;
  Demand demand;
  double transfer_s = 0;
  std::vector<Waiting> waiting{};  // a heap
  /// Whether a schedule's turn has come. Only then are layers that recompute profiled.
  bool is_due = false;
  /// The slowest stage's time, by pairs of passes, by V and by headroom; 0 until it is known.
  std::array<double, 8> slowest_s{};

  [[nodiscard]] Layout layout_with(const Waiting& own) const {
    Layout layout = arranged->layout;
    own.choice.apply_to(layout);
    return layout;
  }
};

void PipelineSearch::add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid,
                                      const Floor& floor) {
  StateProfiles::Known* const states = &states_.known_for(*variant);
  Layout layout = grid;
  for (const ZeroChoice& choice : zeros_.of(grid, grid.ep, grid.expert_tp).all) {
    choice.apply_to(layout);
    const double bound_s = bounds_.least(layout, floor, choice.demand);
    const PlanKind kind(layout, variant->strategies->sequence_parallel);
    if (nodes_.is_possible(bound_s) && nodes_.is_open(bound_s, kind))
      nodes_.add(Bound::Zero, bound_s, kind,
                 [=, this, demand = bounds_.demand_of(layout, floor, choice.demand)] {
                   add_arrangement(variant, *states, layout, demand);
                 });
  }
}

/// Queues it again, with the state that these very strategies have.
void PipelineSearch::add_arrangement(const std::shared_ptr<Variant>& variant,
                                     StateProfiles::Known& states, Layout layout, Demand demand) {
  if (!launch_rule_against(layout, variant->strategies->sequence_parallel, request_).empty())
    return;
  const Cluster& cluster = hardware_.strongest();
  const StageProfile profile{&variant->work(cluster),
                             &states_.of(*variant, states, layout, cluster)};
  const ModelTimes model = cuts_.planner_for(layout, {&profile, 1}).model_times();
  const LayerKinds& layers = cuts_.layers();
  demand.work_s += std::exchange(demand.hidden_s, 0);
  demand.state_bytes = 0;
  for (const int block : recompute_.blocks())
    demand.state_bytes += layers.kinds()[block].before.back() * profile.state->layers[block].bytes;
  if (!recompute_.blocks().empty()) {
    const double busiest_bytes = demand.scratch_bytes + demand.redone_bytes;
    demand.gathered_bytes = demand.scratch_bytes = demand.layer_bytes = INFINITY;
    for (const int block : layers.typical()) {
      const LayerState& state = profile.state->layers[block];
      demand.gathered_bytes = std::min(demand.gathered_bytes, state.transient_bytes);
      demand.scratch_bytes = std::min(demand.scratch_bytes, profile.work->layer(block).scratch);
      demand.layer_bytes = std::min(demand.layer_bytes, state.bytes);
    }
    demand.redone_bytes = std::max(0.0, busiest_bytes - demand.scratch_bytes);
  }
  const bool may_pair =
      expert_overlap_obstacle(request_.graph, request_.target, request_.workload, layout).empty();
  const auto schedules = std::make_shared<Schedules>(
      std::make_shared<Arranged>(variant, std::move(layout)), &states, model, demand);
  const auto bound_of = [this, may_pair, &own = *schedules] {
    const Demand least = may_pair ? paired(own.demand, own.model) : own.demand;
    const Layout& grid = own.arranged->layout;
    const auto step_s = [&](double slowest_s) {
      return least_step_seconds(grid, own.model.work.seconds() - least.hidden_s, fill_, slowest_s) +
             (own.model.once_s / grid.pp);
    };
    return nodes_.lowest_wanted(step_s(0), [&](bool keeps_headroom) {
      return step_s(recompute_.least_stage_seconds(grid, least, keeps_headroom));
    });
  };
  nodes_.add_rising(Bound::Zero, schedules->arranged->kind(), bound_of,
                    [=, this] { add_schedules(schedules); });
}

void PipelineSearch::add_schedules(const std::shared_ptr<Schedules>& schedules) {
  const CutSearch::Shared& arranged = schedules->arranged;
  Layout layout = arranged->layout;
  Variant& variant = *arranged->variant;
  arranged->profiles.reserve(layout.pp);
  for (const Cluster* previous = nullptr; const Cluster* own : hardware_.of_stages(layout)) {
    arranged->profiles.push_back(
        std::exchange(previous, own) == own
            ? arranged->profiles.back()
            : StageProfile{&variant.work(*own),
                           &states_.of(variant, *schedules->states, layout, *own)});
  }
  const Cluster& cluster = hardware_.strongest();
  if (layout.pp > 1)
    schedules->transfer_s =
        least_transfer_seconds(layout, variant.work(cluster), {cluster, request_.target});
  // The other bounds price every layer on the strongest GPUs.
  std::array<double, 2> on_own_gpus_s{};  // alone, and if passes are paired
  std::vector<Waiting>& waiting = schedules->waiting;
  for (const ScheduleChoice choice : schedules_for(layout, cuts_.layers().layers(), request_)) {
    choice.apply_to(layout);
    const Overlap overlap =
        !waiting.empty() && waiting.back().choice.schedule == choice.schedule
            ? waiting.back().overlap
            : overlap_of(request_.graph, request_.target, request_.workload, layout);
    double& slowest_s = on_own_gpus_s[overlap.pairs_passes ? 1 : 0];
    if (slowest_s == 0 && !request_.cluster.groups.empty())
      slowest_s = slowest_seconds(*schedules, overlap, false, {});
    waiting.push_back(
        {least_step_seconds(layout, overlap, schedules->model, slowest_s, schedules->transfer_s),
         length(waiting), choice, overlap});
  }
  std::ranges::make_heap(waiting, std::greater<>());
  add_next_schedule(schedules);
}

double PipelineSearch::slowest_seconds(const Schedules& schedules, Overlap overlap, bool folds,
                                       std::span<const double> room) {
  const Arranged& arranged = *schedules.arranged;
  const ModelTimes& model = schedules.model;
  LayerPrices prices(request_.graph, arranged.profiles, false,
                     request_.cluster.overlaps_communication());
  const auto layers = static_cast<double>(ceil_div(model.layers, arranged.layout.pp));
  const double alone_s =
      WholeLayers(cuts_.layers(), arranged.layout, prices, levels_, {false, folds})
          .least_seconds(layers * model.layer_s, room);
  // A plan with any full recomputation has no pairs.
  std::span<const Recompute> levels = levels_;
  if (levels.back() == Recompute::Full) levels = levels.first(levels.size() - 1);
  if (!overlap.pairs_passes || levels.empty()) return alone_s;
  return std::min(alone_s,
                  WholeLayers(cuts_.layers(), arranged.layout, prices, levels, {true, folds})
                      .least_seconds(layers * model.paired_layer_s, room));
}

double PipelineSearch::divided_bound(const Schedules& schedules, const Layout& layout,
                                     Overlap overlap, bool keeps_headroom) {
  const Demand demand =
      overlap.pairs_passes ? paired(schedules.demand, schedules.model) : schedules.demand;
  return least_step_seconds(layout, overlap, schedules.model,
                            recompute_.least_stage_seconds(layout, demand, keeps_headroom),
                            schedules.transfer_s);
}

double PipelineSearch::whole_layers_bound(Schedules& schedules, const Layout& layout,
                                          Overlap overlap, bool keeps_headroom) {
  double& slowest_s = schedules.slowest_s[(overlap.pairs_passes ? 4 : 0) +
                                          (layout.folds() ? 2 : 0) + (keeps_headroom ? 1 : 0)];
  if (slowest_s == 0 && !recompute_.blocks().empty()) {
    std::vector<double> room = cuts_.rooms(layout, keeps_headroom);
    for (double& bytes : room) bytes *= most_overcount(request_.target);
    slowest_s = slowest_seconds(schedules, overlap, layout.folds(), room);
  }
  return least_step_seconds(layout, overlap, schedules.model, slowest_s, schedules.transfer_s);
}

void PipelineSearch::add_next_schedule(const std::shared_ptr<Schedules>& schedules) {
  std::vector<Waiting>& waiting = schedules->waiting;
  const PlanKind kind = schedules->arranged->kind();
  while (!waiting.empty() &&
         (waiting[0].has_whole_layers != schedules->is_due || !waiting[0].has_divided) &&
         nodes_.is_possible(waiting[0].bound_s) && nodes_.is_open(waiting[0].bound_s, kind)) {
    std::ranges::pop_heap(waiting, std::greater<>());
    Waiting& own = waiting.back();
    const Layout layout = schedules->layout_with(own);
    const bool takes_whole = own.has_whole_layers != schedules->is_due;
    (takes_whole ? own.has_whole_layers : own.has_divided) = true;
    own.bound_s = nodes_.lowest_wanted(own.bound_s, [&](bool keeps_headroom) {
      return std::max(own.bound_s,
                      takes_whole
                          ? whole_layers_bound(*schedules, layout, own.overlap, keeps_headroom)
                          : divided_bound(*schedules, layout, own.overlap, keeps_headroom));
    });
    std::ranges::push_heap(waiting, std::greater<>());
  }
  if (waiting.empty()) return;
  nodes_.add(schedules->is_due ? Bound::WholeLayers : Bound::Schedule, waiting[0].bound_s, kind,
             [=, this] {
               if (std::exchange(schedules->is_due, true)) {
                 std::ranges::pop_heap(schedules->waiting, std::greater<>());
                 add_cuts(schedules, schedules->waiting.back());
                 schedules->waiting.pop_back();
               }
               add_next_schedule(schedules);
             });
}

/// Where memory forces recomputation, a cut that gives up the headroom can be faster.
void PipelineSearch::add_cuts(const std::shared_ptr<Schedules>& schedules, const Waiting& waiting) {
  const CutSearch::Shared& arranged = schedules->arranged;
  const Layout layout = schedules->layout_with(waiting);
  if (request_.checker != nullptr)
    nodes_.claim(Bound::Schedule, divided_bound(*schedules, layout, waiting.overlap, false));
  const double safe_s = std::max(whole_layers_bound(*schedules, layout, waiting.overlap, true),
                                 divided_bound(*schedules, layout, waiting.overlap, true));
  if (safe_s > waiting.bound_s) {
    nodes_.add(Bound::WholeLayers, safe_s, arranged->kind(),
               [=, this] { cuts_.add_cut(arranged, layout, Aim::AnyPlace); });
  } else if (cuts_.add_cut(arranged, layout, Aim::AnyPlace) ==
             request_.pins.recompute.value_or(Recompute::None)) {
    return;
  }
  if (nodes_.takes_risk(waiting.bound_s) && cuts_.rooms(layout, false) != cuts_.rooms(layout, true))
    nodes_.add(Bound::WholeLayers, waiting.bound_s, arranged->kind(Aim::Riskier),
               [=, this] { cuts_.add_cut(arranged, layout, Aim::Riskier); });
}

}  // namespace tp_plan
