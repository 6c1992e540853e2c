#include <nlohmann/json.hpp>

#include "commands/common/candidate_json.hpp"
#include "commands/tune/tuning.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan {

Json tuning_document(const Tuning& tuning) {
  const auto trial_json = [](const TimedPlan& trial) {
    return Json{{"layout", layout_json(trial.plan)},
                {"predicted_s", trial.predicted_s},
                {"measured_s", trial.measured_s}};
  };
  Json document = candidate_document(tuning.best);
  document["measured_s"] = tuning.measured_s;
  if (tuning.best.plan.workload.inference) document["keeps_limits"] = tuning.keeps_limits;
  document["rounds"] = list_of(tuning.rounds, [&](const std::vector<TimedPlan>& round) {
    return list_of(round, trial_json);
  });
  return document;
}

}  // namespace tp_plan
