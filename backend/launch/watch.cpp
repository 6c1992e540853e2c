#include "backend/launch/watch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <numeric>
#include <utility>

#include <unistd.h>
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr int kTicksPerSecond = 20;
constexpr std::chrono::milliseconds kTick{1000 / kTicksPerSecond};
constexpr int kGraceTicks = 10 * kTicksPerSecond;
/// How long to wait for the other processes to answer. mpirun allows one second between its SIGTERM
/// and its SIGKILL.
constexpr std::chrono::milliseconds kRollCall{500};
/// How long to wait before exiting. mpirun kills all processes as soon as one exits, and the others
/// need time to report where they were.
constexpr std::chrono::milliseconds kLinger{400};

constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGPIPE};
std::array<struct sigaction, kSignals.size()> earlier_actions;
std::atomic<int> caught_signal = 0;

void catch_signals(bool defers) {
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    const bool is_wanted = defers || kSignals[i] == SIGINT || kSignals[i] == SIGTERM;
    // With SA_RESETHAND, a second Ctrl-C kills the process at once. A scheduler and its launcher
    // may both send their signal, and that must not cut a save short.
    const bool is_caught_once = !defers || kSignals[i] == SIGINT;
    struct sigaction action{};
    action.sa_handler = [](int signal) { caught_signal = signal; };
    // Ctrl-C also ends a reader such as tee, and the next line of progress must not end the run.
    if (kSignals[i] == SIGPIPE) action.sa_handler = SIG_IGN;
    action.sa_flags = static_cast<int>(SA_RESTART | (is_caught_once ? SA_RESETHAND : 0));
    sigaction(kSignals[i],
              is_wanted && earlier_actions[i].sa_handler != SIG_IGN ? &action : &earlier_actions[i],
              nullptr);
  }
}

/// Asking a GPU for its progress can block behind a call that is stuck in the driver. SIGALRM then
/// ends the process, which is better than a hang.
template <class Question>
auto ask_or_die(const Question& question) {
  constexpr unsigned kPatienceSeconds = 120;
  alarm(kPatienceSeconds);
  const auto cancel = [](const Question*) { alarm(0); };
  const std::unique_ptr<const Question, decltype(cancel)> scope(&question);
  return question();
}

/// Tells the other processes why this one is ending, and returns those that do not answer. Every
/// live process answers with a notice of its own, so these are dead or stopped.
std::vector<int> silent_processes(Processes& processes, const std::string& notice,
                                  std::optional<int> heard_from) {
  std::vector<int> silent(processes.count());
  std::iota(silent.begin(), silent.end(), 0);
  std::erase(silent, processes.index());
  if (heard_from) std::erase(silent, *heard_from);
  processes.post(notice);
  const auto deadline = std::chrono::steady_clock::now() + kRollCall;
  while (!silent.empty() && std::chrono::steady_clock::now() < deadline) {
    while (const auto answer = processes.receive()) std::erase(silent, answer->sender);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return silent;
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  constexpr int kMostNamed = 8;
  if (ranks.size() == 1) return fmt::format("rank {}", ranks[0]);
  const int first = std::min(length(ranks) - 1, kMostNamed);
  const int rest = length(ranks) - first;
  return fmt::format("ranks {} and {}", fmt::join(ranks.begin(), ranks.begin() + first, ", "),
                     rest == 1 ? std::to_string(ranks.back()) : fmt::format("{} more", rest));
}

Watch::Watch(WatchSettings settings)
    : settings_(std::move(settings)), thread_([this] { keep_watch(); }) {
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    sigaction(kSignals[i], nullptr, &earlier_actions[i]);
  catch_signals(false);
}

Watch::~Watch() {
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    sigaction(kSignals[i], &earlier_actions[i], nullptr);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  wakeup_.notify_one();
  thread_.join();
}

void Watch::defer_signals(bool defers) {
  const std::scoped_lock lock(mutex_);
  // A signal that came during the last save has nothing left to stop.
  if (std::exchange(defers_signals_, defers)) caught_signal = 0;
  catch_signals(defers);
}

bool Watch::has_signal() { return caught_signal != 0; }

void Watch::set_timeout(double timeout_s) {
  const std::scoped_lock lock(mutex_);
  settings_.timeout_s = timeout_s;
}

void Watch::set_processes(Processes* processes) {
  const std::scoped_lock lock(mutex_);
  processes_ = processes;
}

void Watch::set_activity(const Activity* activity) {
  const std::scoped_lock lock(mutex_);
  activity_ = activity;
  progress_ = activity != nullptr ? activity->progress() : 0;
  ticks_without_progress_ = 0;
}

void Watch::end_process(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  end_locked(cause);
}

void Watch::expect_end(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = cause;
}

void Watch::keep_watch() {
  std::unique_lock lock(mutex_);
  const auto must_end = [&] { return caught_signal != 0 && !defers_signals_; };
  try {
    while (!wakeup_.wait_for(lock, kTick, [&] { return stopping_ || must_end(); })) {
      if (const auto notice = processes_ != nullptr ? processes_->receive() : std::nullopt)
        end_locked(notice->text, notice->sender);
      if (failure_ && ++ticks_since_failure_ > kGraceTicks) end_locked(*failure_);
      if (has_stalled())
        end_locked(fmt::format("no progress for {} s (--timeout)", settings_.timeout_s));
    }
  } catch (const std::exception& error) {
    end_locked(error.what());
  }
  if (must_end()) end_locked(caught_signal == SIGINT ? "interrupted" : "terminated");
}

bool Watch::has_stalled() {
  if (activity_ == nullptr) return false;
  // Asking a GPU for its progress holds up its launches, so it is asked only a few times.
  constexpr std::int64_t kLooks = 8;
  const std::int64_t limit = std::llround(settings_.timeout_s * kTicksPerSecond);
  if (++ticks_without_progress_ % ceil_div(limit + 1, kLooks) != 0) return false;
  const std::int64_t progress = ask_or_die(activity_->progress);
  if (progress != progress_) ticks_without_progress_ = 0;
  progress_ = progress;
  return ticks_without_progress_ >= limit;
}

void Watch::end_locked(const std::string& cause, std::optional<int> heard_from) {
  std::string message = cause;
  if (activity_ != nullptr) message += "\n  " + ask_or_die(activity_->whereabouts);
  if (processes_ != nullptr) {
    if (activity_ == nullptr)
      message +=
          fmt::format("\n  rank {} was planning, or reading or writing files", processes_->index());
    try {
      const std::vector<int> silent = silent_processes(*processes_, cause, heard_from);
      if (!silent.empty())
        message +=
            fmt::format("\n  no answer from {}, which died or is stopped", rank_list(silent));
    } catch (const RunError& error) {
      message += fmt::format("\n  the other ranks cannot be told: {}", error.what());
    }
  }
  settings_.last_words(message);
  if (processes_ != nullptr) std::this_thread::sleep_for(kLinger);
  // The signal is raised again, because a shell continues its loop or script unless the process
  // died of the signal.
  if (caught_signal != 0 && processes_ == nullptr) {
    static_cast<void>(std::signal(caught_signal, SIG_DFL));
    std::raise(caught_signal);
  }
  std::_Exit(1);
}

}  // namespace tp_plan
