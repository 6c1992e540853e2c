#include "planner/search/pipeline_search.hpp"

#include "core/arithmetic.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/bounds.hpp"
#include "planner/search/layouts.hpp"

namespace tp_plan {

void PipelineSearch::add(const std::shared_ptr<Variant>& variant, const Layout& grid,
                         const Demand& demand, double bound_s) {
  jobs_.add(bound_s, PlanKind(grid, variant->sequence_parallel),
            [=, this] { add_arrangements(variant, grid, demand); });
}

void PipelineSearch::add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid,
                                      Demand demand) {
  StateProfiles::Known* const states = &states_.known_for(*variant);

  const double busiest_bytes = demand.scratch_bytes + demand.redone_bytes;
  for (Layout& each : replica_arrangements(grid, request_)) {
    if (!target_takes_mesh(each, request_)) continue;
    const auto arranged = std::make_shared<const Arranged>(variant, states, std::move(each));
    const Layout& layout = arranged->layout;
    const StageProfile profile = profile_of(*arranged, hardware_.strongest());
    const ModelTimes model = planner_for(layout, {profile}).model_times();
    demand.state_bytes = 0;
    for (const int block : recompute_.blocks()) {
      const LayerState& state = profile.state->layers[block];
      demand.state_bytes += request_.graph.layer_count(block) * state.bytes;
      if (block != recompute_.most_numerous()) continue;
      demand.gathered_bytes = state.transient_bytes;
      demand.scratch_bytes = profile.work->layers(Recompute::None, false)[block].scratch;
      demand.redone_bytes = std::max(0.0, busiest_bytes - demand.scratch_bytes);
      demand.layer_bytes = state.bytes;
    }
    jobs_.add(least_step_seconds(layout, model.work.seconds(), layers_,
                                 recompute_.least_stage_seconds(layout, demand)) +
                  (model.once_s / layout.pp),
              PlanKind(layout, variant->sequence_parallel),
              [=, this] { add_schedules(arranged, model, demand); });
  }
}

void PipelineSearch::add_schedules(const Shared& arranged, const ModelTimes& model,
                                   const Demand& demand) {
  Layout layout = arranged->layout;
  const Cluster& cluster = hardware_.strongest();
  const double transfer_s =
      layout.pp == 1 ? 0
                     : least_transfer_seconds(layout, arranged->variant->work(cluster), cluster);
  const auto schedules = std::make_shared<Schedules>();
  for (const ScheduleChoice choice : schedules_for(layout, layers_, request_)) {
    choice.apply_to(layout);
    schedules->emplace_back(
        least_step_seconds(layout, model, recompute_.least_stage_seconds(layout, demand),
                           transfer_s),
        choice);
  }
  std::ranges::stable_sort(*schedules, {}, &Schedules::value_type::first);
  std::ranges::reverse(*schedules);
  add_next_schedule(arranged, schedules);
}

void PipelineSearch::add_next_schedule(const Shared& arranged,
                                       const std::shared_ptr<Schedules>& schedules) {
  if (schedules->empty()) return;
  jobs_.add(schedules->back().first,
            PlanKind(arranged->layout, arranged->variant->sequence_parallel), [=, this] {
              Layout layout = arranged->layout;
              schedules->back().second.apply_to(layout);
              schedules->pop_back();
              cut_into_chunks(arranged, layout, rooms(layout), 0);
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

/// The planner's count of bytes is close but not exact. So each stage's room is corrected by what
/// the simulator finds: once if all fit, and else until they do.
void PipelineSearch::cut_into_chunks(const Shared& arranged, Layout layout,
                                     std::vector<double> room, int attempt) {
  StagePlanner stages = planner_for(layout, profiles_of(*arranged));
  std::optional<std::vector<Chunk>> chunks = stages.balance(room);
  if (!chunks || *chunks == layout.chunks) return;
  layout.chunks = *std::move(chunks);
  const PipelineTimes times =
      pipeline_times(request_.graph, layout, stages, arranged->variant->work(hardware_.strongest()),
                     hardware_.strongest());
  const std::vector<double> counted = stages.bytes(layout.chunks);
  const auto check = [=, this] {
    const std::vector<double> excess = simulate(*arranged->variant->solved, layout);
    const bool fits = std::ranges::max(excess) <= 0;
    if (attempt == kMaxRefits || (fits && (attempt > 0 || layout.recompute() == Recompute::None)))
      return;
    std::vector<double> corrected(layout.pp);
    std::ranges::transform(counted, excess, corrected.begin(), std::minus<>());
    if (attempt > 0) std::ranges::transform(corrected, room, corrected.begin(), std::ranges::min);
    cut_into_chunks(arranged, layout, corrected, attempt + 1);
  };
  const PlanKind kind(layout, arranged->variant->sequence_parallel);
  const double bound_s = least_step_seconds(layout, times);
  if (jobs_.is_open(bound_s, kind))
    jobs_.add(bound_s, kind,
              [=, this] { jobs_.add(estimator_.seconds(layout, times), kind, check); });
}

std::vector<double> PipelineSearch::simulate(const Plan& solved, const Layout& layout) {
  ++simulated_;
  Plan plan = with_layout(solved, request_.cluster, request_.workload, layout);
  Prediction prediction = predict(lower(plan), plan.cluster);
  std::vector<double> excess;
  excess.reserve(prediction.stages.size());
  for (const StageMemory& stage : prediction.stages)
    excess.push_back(-static_cast<double>(stage.spare_bytes()));
  if (prediction.fits) jobs_.rank({std::move(plan), std::move(prediction)});
  return excess;
}

/// At most, as there may be more communicators.
std::vector<double> PipelineSearch::rooms(const Layout& layout) {
  const int groups =
      (layout.replicas() > 1 ? 1 : 0) + length(layout.tp_axes) + (layout.pp > 1 ? 2 : 0);
  std::vector<double> room(layout.pp);
  for (int stage = 0; stage < layout.pp; ++stage) {
    const DeviceSpec& device = hardware_.of_stage(layout, stage).device;
    room[stage] = room_on(device) - static_cast<double>(groups * device.communicator_bytes);
  }
  return room;
}

StagePlanner PipelineSearch::planner_for(const Layout& layout,
                                         std::vector<StageProfile> profiles) const {
  return {request_.graph,
          layout,
          request_.cluster.overlaps_communication(),
          std::move(profiles),
          request_.pins.recompute,
          request_.cluster.target.get()};
}

}  // namespace tp_plan
