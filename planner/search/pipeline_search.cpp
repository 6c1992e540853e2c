#include "planner/search/pipeline_search.hpp"

#include "core/arithmetic.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/bounds.hpp"
#include "planner/search/layouts.hpp"

namespace tp_plan {

void PipelineSearch::add(const std::shared_ptr<Variant>& variant, const Layout& grid) {
  const double micro_batch_s = variant->work(hardware_.strongest()).total().seconds();
  jobs_.add(least_step_seconds(grid, micro_batch_s, layers_), grid, variant->sequence_parallel,
            [=, this] { add_arrangements(variant, grid); });
}

void PipelineSearch::add_arrangements(const std::shared_ptr<Variant>& variant, const Layout& grid) {
  const auto plan = std::make_shared<Plan>(
      with_layout(*variant->solved, request_.cluster, request_.workload, grid));
  for (const Layout& layout : replica_arrangements(grid, request_)) {
    const auto arranged = std::make_shared<Arranged>(variant, plan, layout);
    const ModelTimes model =
        planner_for(layout, {arranged->on(hardware_.strongest())}).model_times();
    jobs_.add(
        least_step_seconds(layout, model.work.seconds(), layers_) + (model.once_s / layout.pp),
        layout, variant->sequence_parallel, [=, this] { add_schedules(arranged, layout, model); });
  }
}

void PipelineSearch::add_schedules(const Shared& arranged, const Layout& unscheduled,
                                   const ModelTimes& model) {
  const double transfer_s =
      unscheduled.pp == 1 ? 0 : least_transfer_seconds(*arranged->plan, unscheduled);
  for (const Layout& layout : schedules_for(unscheduled, layers_, request_.pins)) {
    jobs_.add(least_step_seconds(layout, model, transfer_s), layout,
              arranged->variant->sequence_parallel,
              [=, this] { cut_into_chunks(arranged, layout, rooms(layout), 0); });
  }
}

/// The planner's count of bytes is close but not exact. So each stage's room is corrected by what
/// the simulator finds: once if all fit, and else until they do.
void PipelineSearch::cut_into_chunks(const Shared& arranged, Layout layout,
                                     std::vector<double> room, int attempt) {
  StagePlanner stages = planner_for(layout, arranged->on_stages(hardware_));
  std::optional<std::vector<Chunk>> chunks = stages.balance(room);
  if (!chunks || *chunks == layout.chunks) return;
  layout.chunks = *std::move(chunks);
  const PipelineTimes times = pipeline_times(*arranged->plan, layout, stages);
  const std::vector<double> counted = stages.bytes(layout.chunks);
  const auto check = [=, this] {
    const std::vector<double> excess = simulate(*arranged->plan, layout);
    const bool fits = std::ranges::max(excess) <= 0;
    if (attempt == kMaxRefits || (fits && (attempt > 0 || layout.recompute() == Recompute::None)))
      return;
    std::vector<double> corrected(layout.pp);
    std::ranges::transform(counted, excess, corrected.begin(), std::minus<>());
    if (attempt > 0) std::ranges::transform(corrected, room, corrected.begin(), std::ranges::min);
    cut_into_chunks(arranged, layout, corrected, attempt + 1);
  };
  const bool sequence_parallel = arranged->variant->sequence_parallel;
  jobs_.add(least_step_seconds(layout, times), layout, sequence_parallel, [=, this] {
    jobs_.add(estimator_.seconds(layout, times), layout, sequence_parallel, check);
  });
}

std::vector<double> PipelineSearch::simulate(const Plan& solved, const Layout& layout) {
  ++simulated_;
  Plan plan = with_layout(solved, request_.cluster, request_.workload, layout);
  Prediction prediction = predict(lower(plan), plan.cluster);
  std::vector<double> excess;
  excess.reserve(prediction.stages.size());
  for (const StageMemory& stage : prediction.stages)
    excess.push_back(static_cast<double>(stage.device_bytes - stage.capacity_bytes));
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
    room[stage] = static_cast<double>(device.memory_bytes - device.context_bytes -
                                      (groups * device.communicator_bytes));
  }
  return room;
}

StagePlanner PipelineSearch::planner_for(const Layout& layout,
                                         std::vector<StageProfile> profiles) const {
  return {request_.graph, layout, request_.cluster.overlaps_communication(), std::move(profiles),
          request_.pins.recompute};
}

}  // namespace tp_plan
