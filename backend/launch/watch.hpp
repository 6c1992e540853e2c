#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "backend/launch/processes.hpp"

namespace tp_plan {

constexpr double kDefaultTimeout = 600;

struct WatchSettings {
  double timeout_s = kDefaultTimeout;
  std::function<void(const std::string&)> last_words{};
};

/// Work that depends on other ranks or processes, and so may stall.
struct Activity {
  std::function<std::string()> whereabouts;  // such as "rank 1 was in step 3, at ..."
  std::function<std::int64_t()> progress = [] { return 0; };
};

/// A thread that ends the process, with status 1 and a message, on a stall, on SIGINT or SIGTERM,
/// or when another process has ended for one of those reasons. It does not try to unwind the ranks,
/// because nothing can release a thread that is inside an MPI collective or a launch on a full GPU
/// queue.
class Watch {
 public:
  explicit Watch(WatchSettings settings);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  void set_timeout(double timeout_s);
  void set_processes(Processes* processes);
  /// Sets the work to watch. Pass null when it is over.
  void set_activity(const Activity* activity);

  /// While this is on, SIGINT, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 only ask the work to stop, and
  /// SIGPIPE is ignored. A second SIGINT still kills the process at once.
  void defer_signals(bool defers);
  [[nodiscard]] static bool has_signal();

  [[noreturn]] void end_process(const std::string& cause);
  /// Ends the process shortly with this cause, unless the watch is destroyed first.
  void expect_end(const std::string& cause);

 private:
  void keep_watch();
  bool has_stalled();
  [[noreturn]] void end_locked(const std::string& cause, std::optional<int> heard_from = {});

  WatchSettings settings_;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  bool stopping_ = false;
  bool defers_signals_ = false;
  Processes* processes_ = nullptr;
  const Activity* activity_ = nullptr;
  std::int64_t progress_ = 0;
  // This counts ticks and not clock time, so that processes which are all suspended together can
  // resume without a timeout.
  std::int64_t ticks_without_progress_ = 0;
  std::optional<std::string> failure_;
  std::int64_t ticks_since_failure_ = 0;
  std::thread thread_;
};

/// Such as "rank 2" or "ranks 0, 1 and 3".
std::string rank_list(const std::vector<int>& ranks);

}  // namespace tp_plan
