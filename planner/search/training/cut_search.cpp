#include "planner/search/training/cut_search.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/stage_memories.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// `judged` says what headroom the plan must keep.
void add_stage(const Plan& plan, const Prediction& judged, const StageMemory& stage,
               Excess& excess) {
  const std::int64_t headroom = headroom_bytes(plan, judged, stage);
  excess.over_capacity.push_back(-static_cast<double>(stage.spare_bytes()));
  excess.over_headroom.push_back(static_cast<double>(headroom - stage.spare_bytes()));
}

Excess excess_by_stage(const Candidate& candidate) {
  Excess excess;
  for (const StageMemory& stage : candidate.prediction.stages)
    add_stage(candidate.plan, candidate.prediction, stage, excess);
  return excess;
}

bool meets(const Excess& excess, Aim aim) { return std::ranges::max(excess.against(aim)) <= 0; }

}  // namespace

std::optional<Recompute> CutSearch::add_cut(const Shared& arranged, const Layout& layout, Aim aim) {
  return add_cut({arranged, layout, {aim, rooms(layout, aim != Aim::Riskier)}});
}

/// It also returns nothing if the layout had these very chunks.
std::optional<Recompute> CutSearch::add_cut(Cut cut) {
  auto& [arranged, layout, budget] = cut;
  StagePlanner stages = planner_for(layout, arranged->profiles);
  // In another framework all layers recompute alike, so overcounting a few bytes would cost a whole
  // level. Its first attempt therefore goes straight to the generous budget.
  const bool is_estimate = budget.attempt == 0;
  std::optional<std::vector<Chunk>> chunks;
  if (!is_estimate || request_.target->rules.any_layout) chunks = stages.balance(budget.room);
  if (!chunks && is_estimate) {
    std::vector<double> generous = budget.room;
    for (double& bytes : generous) bytes *= most_overcount(request_.target);
    chunks = stages.balance(generous);
  }
  if (!chunks || *chunks == layout.chunks) return std::nullopt;
  layout.chunks = *std::move(chunks);
  PipelineTimes times =
      pipeline_times(request_.graph, layout, stages, arranged->variant->work(hardware_.strongest()),
                     {hardware_.strongest(), request_.target});
  times.overlap = overlap_of(request_.graph, request_.target, request_.workload, layout);
  const PlanKind kind = arranged->kind(budget.aim);
  const Recompute level = layout.recompute();
  const double bound_s = least_step_seconds(layout, times);
  nodes_.add(
      Bound::Chunks, bound_s, kind,
      [this, kind, times = std::move(times), own = std::make_shared<const Cut>(std::move(cut))] {
        const double replayed_s = estimator_.seconds(own->layout, times);
        nodes_.add(Bound::TaskReplay, replayed_s, kind, [=, this] { screen(own, replayed_s); });
      });
  return level;
}

/// Finds the cut's memory. Its timing is queued, as a corrected cut will often come first and make
/// that needless.
void CutSearch::screen(const std::shared_ptr<const Cut>& cut, double bound_s) {
  Arranged& arranged = *cut->arranged;
  if (std::ranges::count(contenders_, arranged.variant) == 0)
    contenders_.push_back(arranged.variant);
  const auto known = std::ranges::find_if(arranged.simulated, [&](const auto& each) {
    return each.first.schedule == cut->layout.schedule && each.first.chunks == cut->layout.chunks;
  });
  if (known != arranged.simulated.end()) {
    correct(*cut, known->second);
    return;
  }
  ++simulated_;
  const Plan plan = plan_of(*arranged.variant->strategies, cut->layout);
  StageMemories memories(plan);
  std::optional<Excess> fatal = fatal_excess(*cut, plan, memories, bound_s);
  if (fatal && request_.checker == nullptr) {
    arranged.simulated.emplace_back(cut->layout, *std::move(fatal));
    return;
  }
  const Candidate candidate = evaluate_memory(plan, memories, request_.headroom);
  if (request_.checker != nullptr) check_memory(candidate, counted_bytes(*cut));
  const Excess excess = excess_by_stage(candidate);
  arranged.simulated.emplace_back(cut->layout, excess);
  if (candidate.prediction.fits) {
    const Aim aim = meets(excess, Aim::AnyPlace) ? Aim::AnyPlace : Aim::Riskier;
    nodes_.add(Bound::TaskReplay, bound_s, arranged.kind(aim), [=, this] {
      const Excess exact = rank(plan_of(*cut->arranged->variant->strategies, cut->layout));
      if (meets(excess, cut->budget.aim) && !meets(exact, cut->budget.aim)) correct(*cut, exact);
    });
  }
  const bool is_cut_again = correct(*cut, excess);
  ensure(!fatal || !is_cut_again, "a cut that its fullest stage rules out has no correction");
}

/// Looks at the stage that seems fullest. If that one overflows, and no cut would relieve it
/// however much room the others have, they need not be lowered.
std::optional<Excess> CutSearch::fatal_excess(const Cut& cut, const Plan& plan,
                                              StageMemories& memories, double bound_s) const {
  if (plan.cluster.measured) return std::nullopt;
  const std::vector<double> counted = counted_bytes(cut);
  std::vector<double> room(counted.size());
  std::ranges::transform(cut.budget.room, counted, room.begin(), std::minus<>());
  const auto stage = static_cast<int>(std::ranges::min_element(room) - room.begin());
  Prediction judged;
  judged.headroom = request_.headroom;
  // The other stages are taken to have all the room that a cut could ask for.
  const std::vector<double> before(stage, -INFINITY);
  Excess excess{before, before};
  add_stage(plan, judged, memories.of(stage), excess);
  excess.over_capacity.resize(room.size(), -INFINITY);
  excess.over_headroom.resize(room.size(), -INFINITY);
  const bool takes_risk = cut.budget.aim == Aim::Riskier || nodes_.takes_risk(bound_s);
  if (meets(excess, takes_risk ? Aim::Riskier : Aim::AnyPlace)) return std::nullopt;
  std::ranges::transform(counted, excess.against(cut.budget.aim), room.begin(), std::minus<>());
  if (planner_for(cut.layout, cut.arranged->profiles).balance(room)) return std::nullopt;
  return excess;
}

/// Cuts again with corrected budgets, because StagePlanner's count of bytes is close but not exact.
/// A cut that fits is corrected once if it recomputes. One that does not is corrected until it
/// does. Returns whether there is a new cut.
bool CutSearch::correct(const Cut& cut, const Excess& excess) {
  const auto& [aim, room, attempt] = cut.budget;
  if (attempt == kMaxRefits ||
      (meets(excess, aim) && (attempt > 0 || cut.layout.recompute() == Recompute::None)))
    return false;
  Budget next{aim, counted_bytes(cut), attempt + 1};
  for (int stage = 0; stage < cut.layout.pp; ++stage) {
    next.room[stage] -= excess.against(aim)[stage];
    if (attempt > 0) next.room[stage] = std::min(next.room[stage], room[stage]);
  }
  nodes_.claim(Bound::WholeLayers, 0);
  return add_cut({cut.arranged, cut.layout, std::move(next)}).has_value();
}

std::vector<double> CutSearch::counted_bytes(const Cut& cut) const {
  return planner_for(cut.layout, cut.arranged->profiles).bytes(cut.layout.chunks);
}

Plan CutSearch::plan_of(const Strategies& strategies, const Layout& layout) const {
  return strategies.applied_to({request_.graph, {}, request_.target, {}, {}},
                               on_same_hosts(request_.cluster, layout.devices()), request_.workload,
                               layout);
}

Excess CutSearch::rank(Plan plan) {
  Candidate candidate = evaluate(std::move(plan), request_.headroom);
  nodes_.check(candidate);
  Excess excess = excess_by_stage(candidate);
  if (request_.pins.was_run || target_refusal(candidate.plan).empty())
    nodes_.rank(std::move(candidate));
  return excess;
}

Excess CutSearch::simulate(const Strategies& strategies, const Layout& layout) {
  ++simulated_;
  Plan plan = plan_of(strategies, layout);
  if (request_.checker != nullptr) check_memory(evaluate(plan, request_.headroom), {});
  return rank(std::move(plan));
}

/// `counted` are the bytes that the cut into chunks expected on each stage, if there was one.
void CutSearch::check_memory(const Candidate& candidate, const std::vector<double>& counted) {
  const Layout& layout = candidate.plan.layout;
  const std::vector<double> room = rooms(layout, false);
  double most_bytes = 0;
  for (int stage = 0; stage < layout.pp; ++stage) {
    // The room that the stage would need, in the terms in which the search counts it.
    const double bytes =
        room[stage] - static_cast<double>(candidate.prediction.stages[stage].spare_bytes());
    most_bytes = std::max(most_bytes, bytes);
    if (!counted.empty())
      request_.checker->check(Bound::StageBytes, counted[stage], bytes, candidate.plan);
  }
  // The bound is infinite for a layout that overfills the host, and rightly so.
  if (!candidate.prediction.fits_hosts()) return;
  request_.checker->check(Bound::LayoutBytes, memory_.least_bytes(layout), most_bytes,
                          candidate.plan);
}

std::vector<double> CutSearch::rooms(const Layout& layout, bool keeps_headroom) {
  const int communicators = least_communicators(layout) + (layout.tp_axes.size() > 1 ? 1 : 0);
  std::vector<double> room;
  room.reserve(layout.pp);
  for (const Cluster* previous = nullptr; const Cluster* own : hardware_.of_stages(layout)) {
    room.push_back(std::exchange(previous, own) == own
                       ? room.back()
                       : budget_.bytes(own->device, communicators, keeps_headroom));
  }
  return room;
}

StagePlanner CutSearch::planner_for(const Layout& layout,
                                    std::span<const StageProfile> profiles) const {
  return {layers_,
          layout,
          request_.cluster.overlaps_communication(),
          profiles,
          request_.pins.recompute,
          request_.target};
}

}  // namespace tp_plan
