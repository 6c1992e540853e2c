#include "planner/search/training/task_replay.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <ranges>
#include <span>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/search/training/step_estimate.hpp"

namespace tp_plan {
namespace {

using Step = TaskOrder::Step;

/// Lets each stage go on until it waits for another, and notes what it does.
class TaskSorter {
 public:
  TaskSorter(const Layout& layout, Overlap overlap)
      : stages_(pipeline_schedule(layout, overlap)),
        next_(layout.pp),
        stage_of_(layout.chunks.size()) {
    for (int chunk = 0; chunk < length(stage_of_); ++chunk)
      stage_of_[chunk] = layout.stage_of(chunk);
    // A message is one step, and has a task at each end.
    const auto is_step = [](const ScheduledTask& task) {
      return task.phase != Phase::ReceiveInput && task.phase != Phase::ReceiveGradient;
    };
    steps_.reserve(std::ranges::count_if(stages_ | std::views::join, is_step));
  }

  std::vector<Step> run() && {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < length(stages_); ++stage) {
        while (next_[stage] < length(stages_[stage]) && try_task(stage)) moved = true;
      }
    }
    return std::move(steps_);
  }

 private:
  bool try_task(int stage) {
    const ScheduledTask& task = stages_[stage][next_[stage]];
    switch (task.phase) {
      case Phase::SendOutput: return try_send(stage, task, {Phase::ReceiveInput, task.chunk + 1});
      case Phase::SendGradient:
        return try_send(stage, task, {Phase::ReceiveGradient, task.chunk - 1});
      case Phase::ReceiveInput: return try_hand_over(stage, task.chunk - 1);
      case Phase::ReceiveGradient: return try_hand_over(stage, task.chunk + 1);
      default: steps_.emplace_back(stages_[stage][next_[stage]++], stage); return true;
    }
  }

  /// A receive from another stage is passed along with its send.
  bool try_hand_over(int stage, int source) {
    if (stage_of_[source] != stage) return false;
    ++next_[stage];
    return true;
  }

  bool try_send(int stage, const ScheduledTask& task, const ScheduledTask& wanted) {
    const int peer = stage_of_[wanted.chunk];
    const ScheduledTask& theirs = stages_[peer][next_[peer]];
    if (theirs.phase != wanted.phase || theirs.chunk != wanted.chunk) return false;
    steps_.emplace_back(task, stage, peer);
    ++next_[stage];
    ++next_[peer];
    return true;
  }

  std::vector<std::vector<ScheduledTask>> stages_;
  std::vector<int> next_;
  std::vector<int> stage_of_;  // by chunk
  std::vector<Step> steps_;
};

class TaskReplay {
 public:
  TaskReplay(int stages, int micro_batches, const PipelineTimes& times)
      : times_(times),
        messaging_(times.overlap.messaging),
        clocks_(stages, {.now_s = times.start_s, .worked_until_s = times.start_s}) {
    if (messaging_ == Messaging::Overlapped)
      results_s_.resize(std::size_t{2} * times.chunks.size() * micro_batches);
  }

  std::vector<double> run(std::span<const Step> steps) && {
    for (std::size_t next = 0; next < steps.size(); ++next) {
      const std::size_t first = next;
      while (steps[next].task.tie != Tie::None) ++next;
      if (steps[first].receiver >= 0) {
        send(steps[first]);
      } else {
        compute(steps.subspan(first, next + 1 - first));
      }
    }
    std::vector<double> ends_s(clocks_.size());
    std::ranges::transform(clocks_, ends_s.begin(), &Clock::now_s);
    return ends_s;
  }

 private:
  struct Clock {
    double now_s = 0;
    double worked_until_s = 0;
    double sent_until_s = 0;
    double received_until_s = 0;
    std::array<double, 2> routes_free_s{};  // to the next stage, and to the one before
  };

  double& result_s(const ScheduledTask& task) {
    const std::size_t place = (task.micro_batch * times_.chunks.size()) + task.chunk;
    return results_s_[(2 * place) + (task.phase < Phase::ReceiveGradient ? 0 : 1)];
  }

  void send(const Step& step) {
    const auto& [task, stage, peer] = step;
    Clock& sender = clocks_[stage];
    Clock& receiver = clocks_[peer];
    const double seconds =
        times_.transfers_s[task.chunk - (task.phase == Phase::SendOutput ? 0 : 1)];
    if (messaging_ == Messaging::Overlapped) {
      const int next = stage + 1 < length(clocks_) ? stage + 1 : 0;
      double& free_s = sender.routes_free_s[peer == next ? 0 : 1];
      free_s = std::max(free_s, result_s(task)) + seconds;
      receiver.now_s = std::max(receiver.now_s, free_s);
    } else {
      const double start_s = messaging_ == Messaging::Batched
                                 ? std::max({sender.worked_until_s, sender.sent_until_s,
                                             receiver.worked_until_s, receiver.received_until_s})
                                 : std::max(sender.now_s, receiver.now_s);
      sender.sent_until_s = receiver.received_until_s = start_s + seconds;
      sender.now_s = std::max(sender.now_s, start_s + seconds);
      receiver.now_s = std::max(receiver.now_s, start_s + seconds);
    }
  }

  [[nodiscard]] double seconds_of(const ScheduledTask& task) const {
    const ChunkTimes& own = times_.chunks[task.chunk];
    if (task.phase == Phase::Forward) return own.forward_s;
    return task.phase == Phase::Backward ? own.backward_s : own.weights_s;
  }

  /// Runs a task, and those that are tied to it.
  void compute(std::span<const Step> tied) {
    Clock& clock = clocks_[tied[0].stage];
    const double start_s = clock.now_s;
    for (std::size_t index = 0; index < tied.size(); ++index) {
      const ScheduledTask& task = tied[index].task;
      clock.now_s += seconds_of(task);
      if (task.tie == Tie::Beside)
        clock.now_s -= std::min(times_.chunks[task.chunk].hidden_s,
                                times_.chunks[tied[index + 1].task.chunk].hidden_s);
    }
    clock.worked_until_s = clock.now_s;
    for (std::size_t index = 0; !results_s_.empty() && index < tied.size(); ++index) {
      const ScheduledTask& task = tied[index].task;
      if (task.phase == Phase::WeightGradient) continue;
      // The forward pass of a pair ends no sooner than it would alone.
      const bool leads = task.tie == Tie::Beside && index + 2 == tied.size();
      result_s(task) = leads ? std::min(clock.now_s, start_s + seconds_of(task)) : clock.now_s;
    }
  }

  const PipelineTimes& times_;
  Messaging messaging_;
  std::vector<Clock> clocks_;
  std::vector<double> results_s_;  // by micro-batch, chunk and direction, if messages overlap
};

}  // namespace

TaskOrder::TaskOrder(const Layout& layout, Overlap overlap)
    : stages_(layout.pp),
      micro_batches_(layout.micro_batches),
      steps_(TaskSorter(layout, overlap).run()) {}

std::vector<double> TaskOrder::replay(const PipelineTimes& times) const {
  return TaskReplay(stages_, micro_batches_, times).run(steps_);
}

}  // namespace tp_plan
