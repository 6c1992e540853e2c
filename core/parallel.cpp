#include "core/parallel.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/caller.hpp"
#include "core/error.hpp"
#include "core/host.hpp"

namespace tp_plan {

BackgroundWork::BackgroundWork(int count, int threads, std::function<void(int)> work)
    : count_(count), work_(std::move(work)) {
  for (int thread = 0; thread < std::min(threads, host_core_count() - 1); ++thread) {
    helpers_.push_back(std::async(std::launch::async, [this] {
      const Caller owner([this] { return is_cancelled_.load(); });
      take_turns();
    }));
  }
}

void BackgroundWork::take_turns() {
  for (int index = next_++; index < count_; index = next_++) {
    check_interrupt();
    work_(index);
  }
}

void BackgroundWork::finish() {
  constexpr std::chrono::milliseconds kBetweenChecks{50};
  take_turns();
  for (std::future<void>& helper : helpers_) {
    while (helper.wait_for(kBetweenChecks) != std::future_status::ready) check_interrupt();
    helper.get();
  }
}

void for_each_in_parallel(int count, const std::function<void(int)>& work) {
  BackgroundWork(count, count - 1, work).finish();
}

int find_first_in_parallel(int count, int threads, const std::function<bool(int)>& holds,
                           const std::function<void(int)>& then) {
  std::atomic<int> first = count;
  BackgroundWork(count, threads - 1, [&](int index) {
    if (index > first) return;
    const Caller superseded([&] { return index > first; }, true);
    try {
      if (!holds(index)) return;
      int known = first;
      while (index < known && !first.compare_exchange_weak(known, index)) {
      }
      if (then && index == first) then(index);
    } catch (const Interrupted&) {
      if (!superseded.has_stopped()) throw;
    }
  }).finish();
  return first;
}

}  // namespace tp_plan
