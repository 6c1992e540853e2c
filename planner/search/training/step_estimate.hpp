#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "planner/search/training/stages.hpp"
#include "planner/search/training/task_replay.hpp"

namespace tp_plan {

/// A pipeline as the times of its tasks.
struct PipelineTimes {
  std::vector<ChunkTimes> chunks;
  std::vector<double> transfers_s;  // between each chunk and the next
  std::vector<StageTail> tails;
  double start_s = 0;  // the time that another framework waits for its host before the first task
  Overlap overlap{};
};

/// The message from a stage to the next, for pricing on a cluster of which the layout may use only
/// a part.
Message stage_message(const Layout& layout, int stage, std::int64_t bytes, const Cluster& cluster);

/// `work` gives the sizes of the messages, which are priced on the platform's uniform cluster.
PipelineTimes pipeline_times(const Graph& graph, const Layout& layout, StagePlanner& stages,
                             WorkProfile& work, Platform platform);
double least_transfer_seconds(const Layout& layout, WorkProfile& work, Platform platform);

/// A lower bound on the step time of any cut into the layout's number of chunks, given that the
/// slowest stage takes at least `slowest_s` for a micro-batch.
double least_step_seconds(const Layout& layout, Overlap overlap, const ModelTimes& model,
                          double slowest_s, double transfer_s);
/// A lower bound on the step time of one particular cut, from the times of its chunks.
double least_step_seconds(const Layout& layout, const PipelineTimes& times);

/// Estimates the step time by replaying the schedule task by task, rather than instruction by
/// instruction. That leaves out only small costs, so the result is just below that of the
/// simulator, which takes a hundred times as long.
class StepEstimator {
 public:
  double seconds(const Layout& layout, const PipelineTimes& times);

 private:
  double play(Layout layout, int micro_batches, const PipelineTimes& times);

  std::map<std::tuple<Schedule, int, int, int, Messaging, bool>, TaskOrder> orders_;
};

}  // namespace tp_plan
