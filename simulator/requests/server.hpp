#pragma once

#include <cstdint>
#include <vector>

#include "simulator/requests/scheduler.hpp"

namespace tp_plan {

/// What a pool's servers have done, summed over them.
struct PoolActivity {
  double busy_s = 0;
  double sequence_s = 0;
  double peak_cache_share = 0;
  std::int64_t preemptions = 0;
};

/// One engine. A pipeline has a lane for each stage, whose batches pass the stages in turn, and
/// each lane has a scheduler for each rank of data-parallel attention.
class SimulatedServer {
 public:
  SimulatedServer(const ServerPool& pool, const Speculation& speculation, const Load& load,
                  Sequences& sequences);

  [[nodiscard]] bool is_running(int lane) const { return lanes_[lane].steps > 0; }
  /// When the lane's running batch ends.
  [[nodiscard]] double end_s(int lane) const;

  struct Taken {
    int lane;
    bool ends_sooner;  // the lane repeats a batch, and now stops as soon as it could admit more
  };
  /// Gives the request to the scheduler that has the fewest.
  Taken take(int id, double now_s);
  /// Starts the lane's next batch, if it has work, and appends the other lanes that now end sooner.
  void start(int lane, double now_s, std::vector<int>& shortened);
  /// Ends the lane's batch, and appends the requests that are done here.
  void complete(int lane, PoolActivity& totals, std::vector<int>& finished);
  /// Appends a record for each rank's part of the lane's running batch.
  void describe(int lane, const IterationRecord& base, std::vector<IterationRecord>& log) const;

 private:
  struct Lane {
    std::vector<BatchScheduler> schedulers{};
    std::vector<ScheduledBatch> batches{};
    // The running batch, which is repeated for `steps` steps. With 0, there is none.
    std::int64_t steps = 0;
    double known_s = 0;
    double start_s = 0;
    double step_s = 0;
    double period_s = 0;
    double last_step_s = -1;  // when the last step began, if another follows it at once
  };

  /// Returns whether any rank has work.
  static bool form(Lane& lane, double known_s);
  /// For how many steps the lane's batch can be priced as one.
  std::int64_t repeats(Lane& lane) const;
  /// Stops a batch that repeats after the running step and `more`. Returns whether that is sooner.
  static bool cut_short(Lane& lane, double now_s, int more);
  void start_in_pipeline(Lane& lane, IterationTime time, bool is_calm);

  const ServerPool* pool_;
  double tokens_per_step_;
  std::vector<Lane> lanes_;
  int next_scheduler_ = 0;
  // When the pipeline can take another batch, and when its last one ends.
  double free_s_ = 0;
  double drained_s_ = 0;
  double prompts_end_s_ = 0;  // when the last batch with a prompt leaves it
};

}  // namespace tp_plan
