#include "planner/search/training/pipeline_search.hpp"

#include "core/arithmetic.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/search/layouts.hpp"
#include "planner/search/scopes.hpp"
#include "planner/search/training/bounds.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// A cut adds up peaks that need not come at one time, so it tends to count too many bytes. One
/// that is over by this much is still simulated. A wider margin finds slightly faster plans now and
/// then, but makes the search many times slower wherever memory is tight.
constexpr double kMostOvercount = 1.01;
/// Software with replicas alone has so few layouts that a wide margin costs little.
constexpr double kMostOvercountOfReplicas = 1.25;

/// The demand if every pass had a partner.
Demand paired(Demand demand, const ModelTimes& model) {
  demand.hidden_s = model.work.hidden_s;
  demand.work_s -= demand.hidden_s;
  return demand;
}

}  // namespace

void PipelineSearch::add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid,
                                      Demand demand) {
  StateProfiles::Known* const states = &states_.known_for(*variant);

  const double busiest_bytes = demand.scratch_bytes + demand.redone_bytes;
  for (Layout& each : replica_arrangements(grid, request_)) {
    if (!launch_rule_against(each, variant->sequence_parallel, request_).empty()) continue;
    const auto arranged = std::make_shared<Arranged>(variant, states, std::move(each));
    const Layout& layout = arranged->layout;
    const StageProfile profile = profile_of(*arranged, hardware_.strongest());
    const ModelTimes model = planner_for(layout, {profile}).model_times();
    demand.state_bytes = 0;
    for (const int block : recompute_.blocks())
      demand.state_bytes +=
          layers_.kinds()[block].before.back() * profile.state->layers[block].bytes;
    if (!recompute_.blocks().empty()) {
      demand.gathered_bytes = demand.scratch_bytes = demand.layer_bytes = INFINITY;
      for (const int block : layers_.typical()) {
        const LayerState& state = profile.state->layers[block];
        demand.gathered_bytes = std::min(demand.gathered_bytes, state.transient_bytes);
        demand.scratch_bytes = std::min(
            demand.scratch_bytes, profile.work->layers(Recompute::None, false)[block].scratch);
        demand.layer_bytes = std::min(demand.layer_bytes, state.bytes);
      }
      demand.redone_bytes = std::max(0.0, busiest_bytes - demand.scratch_bytes);
    }
    const bool may_pair =
        expert_overlap_obstacle(request_.graph, request_.target, request_.workload, layout).empty();
    const Demand least = may_pair ? paired(demand, model) : demand;
    nodes_.add(Bound::Zero,
               least_step_seconds(layout, model.work.seconds() - least.hidden_s, fill_,
                                  recompute_.least_stage_seconds(layout, least)) +
                   (model.once_s / layout.pp),
               PlanKind(layout, variant->sequence_parallel),
               [=, this] { add_schedules(arranged, model, demand); });
  }
}

void PipelineSearch::add_schedules(const Shared& arranged, const ModelTimes& model,
                                   const Demand& demand) {
  Layout layout = arranged->layout;
  const Cluster& cluster = hardware_.strongest();
  const double transfer_s = layout.pp == 1
                                ? 0
                                : least_transfer_seconds(layout, arranged->variant->work(cluster),
                                                         {cluster, request_.target});
  // The other bounds price every layer on the strongest GPUs.
  std::array<double, 2> on_own_gpus_s{};  // alone, and if passes are paired
  if (!request_.cluster.groups.empty()) {
    StagePlanner stages = planner_for(layout, profiles_of(*arranged));
    on_own_gpus_s = {stages.least_slowest_seconds(false), stages.least_slowest_seconds(true)};
  }
  const auto schedules = std::make_shared<Schedules>();
  for (const ScheduleChoice choice : schedules_for(layout, layers_.layers(), request_)) {
    choice.apply_to(layout);
    const Overlap overlap = overlap_of(request_.graph, request_.target, request_.workload, layout);
    const double slowest_s =
        std::max(on_own_gpus_s[overlap.pairs_passes ? 1 : 0],
                 recompute_.least_stage_seconds(
                     layout, overlap.pairs_passes ? paired(demand, model) : demand));
    schedules->emplace_back(least_step_seconds(layout, overlap, model, slowest_s, transfer_s),
                            choice);
  }
  std::ranges::stable_sort(*schedules, {}, &Schedules::value_type::first);
  std::ranges::reverse(*schedules);
  add_next_schedule(arranged, schedules);
}

void PipelineSearch::add_next_schedule(const Shared& arranged,
                                       const std::shared_ptr<Schedules>& schedules) {
  if (schedules->empty()) return;
  nodes_.add(Bound::Schedule, schedules->back().first,
             PlanKind(arranged->layout, arranged->variant->sequence_parallel), [=, this] {
               Layout layout = arranged->layout;
               const auto [bound_s, choice] = schedules->back();
               schedules->pop_back();
               choice.apply_to(layout);
               add_cuts(arranged, layout, bound_s);
               add_next_schedule(arranged, schedules);
             });
}

StageProfile PipelineSearch::profile_of(const Arranged& arranged, const Cluster& cluster) {
  return {&arranged.variant->work(cluster),
          &states_.of(*arranged.variant, *arranged.states, arranged.layout, cluster)};
}

std::vector<StageProfile> PipelineSearch::profiles_of(const Arranged& arranged) {
  const Layout& layout = arranged.layout;
  std::vector<StageProfile> profiles;
  const Cluster* previous = nullptr;
  for (int stage = 0; stage < layout.pp; ++stage) {
    const Cluster& cluster = hardware_.of_stage(layout, stage);
    profiles.push_back(std::exchange(previous, &cluster) == &cluster
                           ? profiles.back()
                           : profile_of(arranged, cluster));
  }
  return profiles;
}

/// Where memory forces recomputation, a cut that gives up the headroom can be faster.
void PipelineSearch::add_cuts(const Shared& arranged, const Layout& layout, double bound_s) {
  const std::vector<double> room = rooms(layout, true);
  if (cut_into_chunks(arranged, layout, {Aim::AnyPlace, room}) ==
      request_.pins.recompute.value_or(Recompute::None))
    return;
  const Cut whole{Aim::Riskier, rooms(layout, false)};
  if (whole.room == room) return;
  nodes_.add(Bound::Schedule, bound_s,
             PlanKind(layout, arranged->variant->sequence_parallel, whole.aim),
             [=, this] { cut_into_chunks(arranged, layout, whole); });
}

std::optional<Recompute> PipelineSearch::cut_into_chunks(const Shared& arranged, Layout layout,
                                                         const Cut& cut) {
  StagePlanner stages = planner_for(layout, profiles_of(*arranged));
  // In another framework all layers recompute alike, so overcounting a few bytes would cost a whole
  // level. Its first attempt therefore goes straight to the generous budget.
  const bool is_estimate = cut.attempt == 0;
  std::optional<std::vector<Chunk>> chunks;
  if (!is_estimate || request_.target->rules.any_layout) chunks = stages.balance(cut.room);
  if (!chunks && is_estimate) {
    std::vector<double> generous = cut.room;
    const LayoutRules& rules = request_.target->rules;
    for (double& bytes : generous)
      bytes *=
          !rules.any_layout && rules.degrees.empty() ? kMostOvercountOfReplicas : kMostOvercount;
    chunks = stages.balance(generous);
  }
  if (!chunks || *chunks == layout.chunks) return std::nullopt;
  layout.chunks = *std::move(chunks);
  PipelineTimes times =
      pipeline_times(request_.graph, layout, stages, arranged->variant->work(hardware_.strongest()),
                     {hardware_.strongest(), request_.target});
  times.overlap = overlap_of(request_.graph, request_.target, request_.workload, layout);
  const PlanKind kind(layout, arranged->variant->sequence_parallel, cut.aim);
  if (const double bound_s = least_step_seconds(layout, times); nodes_.is_open(bound_s, kind)) {
    const auto check = [=, this, counted = stages.bytes(layout.chunks)] {
      refit(arranged, layout, cut, counted);
    };
    nodes_.add(Bound::Chunks, bound_s, kind, [=, this] {
      nodes_.add(Bound::TaskReplay, estimator_.seconds(layout, times), kind, check);
    });
  }
  return layout.recompute();
}

/// Simulates a cut, and cuts again with corrected budgets, because StagePlanner's count of bytes is
/// close but not exact. A cut that fits is corrected once if it recomputes. One that does not fit
/// is corrected until it does.
void PipelineSearch::refit(const Shared& arranged, const Layout& layout, const Cut& cut,
                           const std::vector<double>& counted) {
  if (std::ranges::count(contenders_, arranged->variant) == 0)
    contenders_.push_back(arranged->variant);
  auto& simulated = arranged->simulated;
  auto known = std::ranges::find_if(simulated, [&](const auto& each) {
    return each.first.schedule == layout.schedule && each.first.chunks == layout.chunks;
  });
  if (known == simulated.end())
    known = simulated.emplace(known, layout, simulate(*arranged->variant->solved, layout, counted));
  const Excess found = known->second;
  const std::vector<double>& excess =
      cut.aim == Aim::Riskier ? found.over_capacity : found.over_headroom;
  const bool fits = std::ranges::max(excess) <= 0;
  if (cut.attempt == kMaxRefits ||
      (fits && (cut.attempt > 0 || layout.recompute() == Recompute::None)))
    return;
  Cut next{cut.aim, counted, cut.attempt + 1};
  for (int stage = 0; stage < layout.pp; ++stage) {
    next.room[stage] -= excess[stage];
    if (cut.attempt > 0) next.room[stage] = std::min(next.room[stage], cut.room[stage]);
  }
  cut_into_chunks(arranged, layout, next);
}

void PipelineSearch::check_memory(const Candidate& candidate, const std::vector<double>& counted) {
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
  if (!std::ranges::all_of(candidate.prediction.stages, &StageMemory::fits_host)) return;
  request_.checker->check(Bound::LayoutBytes, memory_.least_bytes(layout), most_bytes,
                          candidate.plan);
}

PipelineSearch::Excess PipelineSearch::simulate(const Plan& solved, const Layout& layout,
                                                const std::vector<double>& counted) {
  ++simulated_;
  Candidate candidate =
      evaluate_if_fitting(with_layout(solved, on_same_hosts(request_.cluster, layout.devices()),
                                      request_.workload, layout),
                          request_.headroom);
  nodes_.check(candidate);
  if (request_.checker != nullptr) check_memory(candidate, counted);
  Excess excess;
  for (const StageMemory& stage : candidate.prediction.stages) {
    const std::int64_t headroom = headroom_bytes(candidate.plan, candidate.prediction, stage);
    excess.over_capacity.push_back(-static_cast<double>(stage.spare_bytes()));
    excess.over_headroom.push_back(static_cast<double>(headroom - stage.spare_bytes()));
  }
  if (request_.pins.was_run || target_refusal(candidate.plan).empty())
    nodes_.rank(std::move(candidate));
  return excess;
}

std::vector<double> PipelineSearch::rooms(const Layout& layout, bool keeps_headroom) {
  // A lower bound on the communicators; the Program may have more.
  const int communicators =
      (layout.replicas() > 1 ? 1 : 0) + length(layout.tp_axes) + (layout.pp > 1 ? 2 : 0);
  std::vector<double> room(layout.pp);
  for (int stage = 0; stage < layout.pp; ++stage) {
    room[stage] =
        budget_.bytes(hardware_.of_stage(layout, stage).device, communicators, keeps_headroom);
  }
  return room;
}

StagePlanner PipelineSearch::planner_for(const Layout& layout,
                                         std::vector<StageProfile> profiles) const {
  return {layers_,
          layout,
          request_.cluster.overlaps_communication(),
          std::move(profiles),
          request_.pins.recompute,
          request_.target};
}

}  // namespace tp_plan
