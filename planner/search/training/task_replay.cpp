#include "planner/search/training/task_replay.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

class TaskReplay {
 public:
  TaskReplay(const Layout& layout, const std::vector<std::vector<ScheduledTask>>& stages,
             const PipelineTimes& times)
      : layout_(layout),
        stages_(stages),
        times_(times),
        messaging_(times.overlap.messaging),
        clocks_(layout.pp, {.now_s = times.start_s, .worked_until_s = times.start_s}) {
    if (messaging_ == Messaging::Overlapped)
      results_s_.resize(std::size_t{2} * layout.chunks.size() * layout.micro_batches);
  }

  std::vector<double> run() && {
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < layout_.pp; ++stage) {
        while (clocks_[stage].next < length(stages_[stage]) && try_task(stage)) moved = true;
      }
    }
    std::vector<double> ends_s(clocks_.size());
    std::ranges::transform(clocks_, ends_s.begin(), &Clock::now_s);
    return ends_s;
  }

 private:
  struct Clock {
    int next = 0;
    double now_s = 0;
    double worked_until_s = 0;
    double sent_until_s = 0;
    double received_until_s = 0;
    std::array<double, 2> routes_free_s{};  // to the next stage, and to the one before
  };

  double& result_s(const ScheduledTask& task) {
    const std::size_t place = (task.micro_batch * layout_.chunks.size()) + task.chunk;
    return results_s_[(2 * place) + (task.phase < Phase::ReceiveGradient ? 0 : 1)];
  }

  bool try_task(int stage) {
    const ScheduledTask& task = stages_[stage][clocks_[stage].next];
    switch (task.phase) {
      case Phase::SendOutput: return try_send(stage, task, {Phase::ReceiveInput, task.chunk + 1});
      case Phase::SendGradient:
        return try_send(stage, task, {Phase::ReceiveGradient, task.chunk - 1});
      case Phase::ReceiveInput: return try_hand_over(stage, task.chunk - 1);
      case Phase::ReceiveGradient: return try_hand_over(stage, task.chunk + 1);
      default: compute(stage); return true;
    }
  }

  /// A receive from another stage is passed along with its send.
  bool try_hand_over(int stage, int source) {
    if (layout_.stage_of(source) != stage) return false;
    ++clocks_[stage].next;
    return true;
  }

  bool try_send(int stage, const ScheduledTask& task, const ScheduledTask& wanted) {
    const int peer = layout_.stage_of(wanted.chunk);
    Clock& sender = clocks_[stage];
    Clock& receiver = clocks_[peer];
    const ScheduledTask& theirs = stages_[peer][receiver.next];
    if (theirs.phase != wanted.phase || theirs.chunk != wanted.chunk) return false;
    const double seconds = times_.transfers_s[std::min(task.chunk, wanted.chunk)];
    if (messaging_ == Messaging::Overlapped) {
      double& free_s = sender.routes_free_s[peer == (stage + 1) % layout_.pp ? 0 : 1];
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
    ++sender.next;
    ++receiver.next;
    return true;
  }

  [[nodiscard]] double seconds_of(const ScheduledTask& task) const {
    const ChunkTimes& own = times_.chunks[task.chunk];
    if (task.phase == Phase::Forward) return own.forward_s;
    return task.phase == Phase::Backward ? own.backward_s : own.weights_s;
  }

  /// Runs the next task, and those that are tied to it.
  void compute(int stage) {
    Clock& clock = clocks_[stage];
    const std::vector<ScheduledTask>& tasks = stages_[stage];
    const int first = clock.next;
    const double start_s = clock.now_s;
    for (bool is_tied = true; is_tied; ++clock.next) {
      const ScheduledTask& task = tasks[clock.next];
      clock.now_s += seconds_of(task);
      if (task.tie == Tie::Beside)
        clock.now_s -= std::min(times_.chunks[task.chunk].hidden_s,
                                times_.chunks[tasks[clock.next + 1].chunk].hidden_s);
      is_tied = task.tie != Tie::None;
    }
    clock.worked_until_s = clock.now_s;
    for (int index = first; !results_s_.empty() && index < clock.next; ++index) {
      const ScheduledTask& task = tasks[index];
      if (task.phase == Phase::WeightGradient) continue;
      // The forward pass of a pair ends no sooner than it would alone.
      const bool leads = task.tie == Tie::Beside && index + 2 == clock.next;
      result_s(task) = leads ? std::min(clock.now_s, start_s + seconds_of(task)) : clock.now_s;
    }
  }

  const Layout& layout_;
  const std::vector<std::vector<ScheduledTask>>& stages_;
  const PipelineTimes& times_;
  Messaging messaging_;
  std::vector<Clock> clocks_;
  std::vector<double> results_s_;  // by micro-batch, chunk and direction, if messages overlap
};

}  // namespace

std::vector<double> replay_tasks(const Layout& layout,
                                 const std::vector<std::vector<ScheduledTask>>& stages,
                                 const PipelineTimes& times) {
  return TaskReplay(layout, stages, times).run();
}

}  // namespace tp_plan
