#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/launch/watch.hpp"

namespace tp_plan {

/// The processes that run plans together, as one of them sees them. All must take the same path
/// through a command, so each decision rests on data that they have exchanged.
class ProcessWorld {
 public:
  /// A world of this process alone, without a Watch.
  ProcessWorld() = default;
  /// A world with a Watch. Under `mpirun` or `srun`, it joins the other processes.
  explicit ProcessWorld(WatchSettings settings);
  explicit ProcessWorld(std::unique_ptr<Processes> processes);
  ProcessWorld(const ProcessWorld&) = delete;
  ProcessWorld& operator=(const ProcessWorld&) = delete;
  ~ProcessWorld();

  /// Null if no launcher started this process, which then drives all ranks.
  [[nodiscard]] Processes* processes() const { return processes_.get(); }
  [[nodiscard]] int index() const { return processes_ ? processes_->index() : 0; }
  [[nodiscard]] int count() const { return processes_ ? processes_->count() : 1; }
  /// The indices of the processes on this host, including this one.
  [[nodiscard]] const std::vector<int>& neighbours() const { return neighbours_; }
  /// The number of cores of all processes together.
  [[nodiscard]] int cores() const;

  /// Runs `work`. If it throws in one process, the same error is thrown in all of them, at their
  /// next exchange.
  void together(const std::string& purpose, const std::function<void()>& work);
  /// Returns every process's `bytes`, in the order of their indices. `purpose` completes the
  /// message "waiting for the others ...".
  std::vector<std::string> exchange(const std::string& bytes, const std::string& purpose);
  void add_up(std::span<float> values);
  /// The sum over all processes, modulo 2^64.
  template <std::integral Number>
  Number sum(Number own, const std::string& purpose) {
    std::uint64_t total = 0;
    for (const std::string& each :
         exchange(std::to_string(static_cast<std::uint64_t>(own)), purpose))
      total += std::stoull(each);
    return static_cast<Number>(total);
  }

  /// Null if this process's signals are not tp-plan's to handle.
  [[nodiscard]] Watch* watch() const { return watch_.get(); }

  void set_timeout(double timeout_s) {
    if (watch_) watch_->set_timeout(timeout_s);
  }
  /// Runs `work` under the timeout.
  void watched(const Activity& activity, const std::function<void()>& work);
  /// Reports that a rank has failed while others may be waiting for it. This ends the process,
  /// unless it is the only one.
  void fail_midway(const std::string& cause);

 private:
  void meet_neighbours();
  std::vector<std::string> gather(char outcome, const std::string& bytes,
                                  const std::string& purpose);
  [[nodiscard]] Activity waiting(const std::string& purpose) const;

  std::unique_ptr<Watch> watch_;
  std::unique_ptr<Processes> processes_;
  std::vector<int> neighbours_ = {0};
  int cores_ = 0;
  bool failure_is_shared_ = false;
};

/// For callers that need no launcher and no watch.
ProcessWorld& lone_process();

}  // namespace tp_plan
