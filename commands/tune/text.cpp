#include <fmt/format.h>

#include "commands/common/table.hpp"
#include "commands/common/workload_text.hpp"
#include "commands/tune/tuning.hpp"

namespace tp_plan {

std::string tuning_text(const Tuning& tuning) {
  Table table("><>>>><");
  table.add({"round", "layout", "predicted", "measured", "error", "spread"});
  for (std::size_t round = 0; round < tuning.rounds.size(); ++round) {
    for (const TimedPlan& trial : tuning.rounds[round]) {
      const char* const remark = trial.measured_s == tuning.measured_s ? "fastest" : "";
      table.add({std::to_string(round + 1), describe_layout(trial.plan),
                 format_seconds(trial.predicted_s), format_seconds(trial.measured_s),
                 signed_percent((trial.predicted_s / trial.measured_s) - 1),
                 "±" + percent(trial.spread), trial.keeps_limits ? remark : "too slow"});
    }
  }
  if (!tuning.keeps_limits)
    return fmt::format(
        "{}\n\n{}\nNo plan kept the limits when it ran. Give a smaller --batch, or looser "
        "limits.\n",
        plan_title(tuning.best.plan), table.text());
  return fmt::format(
      "{}\n\n{}\nFastest: {}, measured at {} and now predicted at {}.\n{}\n",
      plan_title(tuning.best.plan), table.text(), describe_layout(tuning.best.plan),
      format_seconds(tuning.measured_s), format_seconds(tuning.best.prediction.step_time_s),
      tuning.settled ? "Planning again after calibration found nothing better."
                     : "The calibrated planner has yet another plan to try; raise --rounds.");
}

}  // namespace tp_plan
