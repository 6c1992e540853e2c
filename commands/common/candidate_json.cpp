#include "commands/common/candidate_json.hpp"

#include <nlohmann/json.hpp>

#include "commands/common/metrics.hpp"
#include "cost/frameworks/settings.hpp"
#include "planner/confidence.hpp"
#include "planner/fast_settings.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan {
namespace {

Json stage_json(const StageMemory& stage) {
  Json kinds = Json::object();
  for (std::size_t kind = 0; kind < stage.by_kind.size(); ++kind)
    kinds[names_of<MemoryKind>()[kind]] = stage.by_kind[kind];
  return {{"allocated_bytes", stage.allocated_bytes},
          {"reserved_bytes", stage.reserved_bytes},
          {"device_bytes", stage.device_bytes},
          {"needed_bytes", stage.needed_bytes()},
          {"capacity_bytes", stage.capacity_bytes},
          {"bytes_by_kind", kinds},
          {"host_bytes", stage.host_bytes},
          {"host_capacity_bytes", stage.host_capacity_bytes}};
}

Json prediction_json(const Plan& plan, const Prediction& prediction) {
  Json all = {{"fits", prediction.fits}, {"stages", list_of(prediction.stages, stage_json)}};
  if (const auto& times = prediction.generation) {
    all.update({{"first_token_s", times->first_token_s},
                {"token_s", times->token_s},
                {"total_s", prediction.step_time_s}});
  } else {
    all.update({{"step_time_s", prediction.step_time_s},
                {"utilisation", utilisation(plan, prediction.step_time_s)},
                {"flops_per_device", flops_per_device(plan, prediction.step_time_s)},
                {"peak_flops", peak_flops(plan)}});
  }
  all.update({{"compute_s", prediction.compute_s},
              {"exposed_communication_s", prediction.exposed_communication_s},
              {"bubble_s", prediction.bubble_s},
              {"tokens_per_s", throughput(plan, prediction.step_time_s)},
              {"capacity_bytes", prediction.capacity_bytes},
              {"devices", plan.cluster.devices},
              {"headroom_bytes", headroom_bytes(plan, prediction, prediction.fullest_stage())},
              {"near_limit", is_near_limit(plan, prediction)}});
  const ErrorRange range = error_range(plan, prediction);
  all.update(
      {{"basis", name_of(range.basis)},
       {"time_range_s",
        {prediction.step_time_s / (1 + range.time), prediction.step_time_s * (1 + range.time)}}});
  return all;
}

}  // namespace

Json candidate_document(const Candidate& candidate) {
  Json all = {{"layout", layout_json(candidate.plan)},
              {"prediction", prediction_json(candidate.plan, candidate.prediction)}};
  if (const std::string sharding = candidate.plan.target->setting("sharding"); !sharding.empty())
    all["sharding"] = sharding;
  if (const auto settings = settings_in_effect(candidate.plan); !settings.empty())
    all["settings"] = settings_json(settings);
  if (candidate.plan.workload.inference) all["batch"] = candidate.plan.workload.global_batch;
  return all;
}

}  // namespace tp_plan
