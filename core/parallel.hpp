#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace tp_plan {

/// Calls `work(index)` for each index below `count` on other threads, while its owner is free to
/// do something else. If it is destroyed before `finish`, those calls are interrupted.
class BackgroundWork {
 public:
  /// It starts at most `threads`, and leaves one of this machine's cores to its owner.
  BackgroundWork(int count, int threads, std::function<void(int)> work);
  BackgroundWork(const BackgroundWork&) = delete;
  BackgroundWork& operator=(const BackgroundWork&) = delete;
  ~BackgroundWork() { is_cancelled_ = true; }

  /// Helps with the calls that are left, and waits for the others. It passes an exception on.
  void finish();

 private:
  void take_turns();

  int count_;
  std::function<void(int)> work_;
  std::atomic<int> next_ = 0;
  std::atomic<bool> is_cancelled_ = false;
  std::vector<std::future<void>> helpers_;  // last, as destroying them waits for their threads
};

/// Calls `work(index)` for each index below `count`, on all of this machine's cores. An exception
/// is passed on, and may interrupt the other calls.
void for_each_in_parallel(int count, const std::function<void(int)>& work);

/// The first index below `count` for which `holds(index)`, or `count`. Up to `threads` indices are
/// tried at once, and those beyond one that holds are interrupted. The thread that finds one goes
/// on with `then(index)` at once, and is interrupted there if an earlier index turns out to hold.
int find_first_in_parallel(int count, int threads, const std::function<bool(int)>& holds,
                           const std::function<void(int)>& then = {});

}  // namespace tp_plan
