#include <algorithm>

#include "planner/lowering/schedules/pipeline_schedule.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// The most tasks of phase `opens` that wait for their task of phase `closes`.
int most_open(const std::vector<ScheduledTask>& tasks, Phase opens, Phase closes) {
  int open = 0;
  int most = 0;
  for (const ScheduledTask& task : tasks) {
    open += (task.phase == opens ? 1 : 0) - (task.phase == closes ? 1 : 0);
    most = std::max(most, open);
  }
  return most;
}

void check_row(const Layout& layout) {
  INFO(schedule_text(layout), " on ", layout.pp, " stages with ", layout.micro_batches);
  const std::vector<std::vector<ScheduledTask>> stages = pipeline_schedule(layout);
  for (int stage = 0; stage < layout.pp; ++stage) {
    const std::vector<ScheduledTask>& tasks = stages[stage];
    for (const Phase phase : {Phase::Forward, Phase::Backward})
      CHECK(std::ranges::count(tasks, phase, &ScheduledTask::phase) ==
            layout.micro_batches * layout.virtual_stages());
    CHECK(std::ranges::all_of(
        tasks, [&](const ScheduledTask& task) { return layout.stage_of(task.chunk) == stage; }));
    CHECK(most_open(tasks, Phase::Forward, Phase::Backward) == forwards_in_flight(layout, stage));
    if (layout.splits_backward())
      CHECK(most_open(tasks, Phase::Backward, Phase::WeightGradient) ==
            weight_gradients_in_flight(layout, stage));
  }
}

TEST_CASE("what the bounds read from a schedule's row is what its generator does") {
  for (std::size_t row = 0; row < kEnumSize<Schedule>; ++row) {
    for (const int pp : {2, 3, 5}) {
      for (const int rounds : {1, 2, 3, 4, 5, 7, 11}) {
        Layout layout{.tp_axes = {}, .pp = pp, .schedule = static_cast<Schedule>(row)};
        layout.micro_batches = layout.interleaves() ? rounds * pp : rounds + 1;
        layout.chunks.resize(layout.interleaves() ? 3 * pp : pp);
        if (layout.folds()) layout.chunks.resize(std::size_t{2} * pp);
        if (layout.schedule == Schedule::DualPipeV) layout.micro_batches = (2 * pp) + rounds - 1;
        REQUIRE(info_of(layout.schedule).suits(layout.pipeline_shape()));
        check_row(layout);
      }
    }
  }
}

}  // namespace
}  // namespace tp_plan::testing
