#pragma once

#include <vector>

#include "planner/lowering/schedules/pipeline_schedule.hpp"

namespace tp_plan {

struct PipelineTimes;

/// The tasks and messages of all stages, each after those that it waits for. That order does not
/// depend on their times, so it is found once for a schedule and serves every cut.
class TaskOrder {
 public:
  TaskOrder(const Layout& layout, Overlap overlap);

  /// When each stage ends its last task.
  [[nodiscard]] std::vector<double> replay(const PipelineTimes& times) const;

  struct Step {
    ScheduledTask task;
    int stage;
    int receiver = -1;  // the stage that a message goes to
  };

 private:
  int stages_;
  int micro_batches_;
  std::vector<Step> steps_;
};

}  // namespace tp_plan
