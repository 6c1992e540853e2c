#include "core/parallel.hpp"

#include <stdexcept>
#include <thread>

#include "core/caller.hpp"
#include "core/error.hpp"
#include "core/host.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

[[noreturn]] void wait_for_interrupt() {
  for (;; std::this_thread::yield()) check_interrupt();
}

TEST_CASE("work in parallel calls each index once") {
  std::vector<int> calls(1000);
  for_each_in_parallel(1000, [&](int index) { ++calls[index]; });
  CHECK(calls == std::vector<int>(1000, 1));
}

TEST_CASE("work in parallel passes an exception on, whichever thread meets it") {
  for (int failing = 0; failing < 8; ++failing) {
    const auto work = [&](int index) {
      if (index == failing) throw std::runtime_error("failed");
    };
    CHECK_THROWS_AS(for_each_in_parallel(8, work), std::runtime_error);
  }
}

TEST_CASE("the first index that holds is found, and work on later ones is interrupted") {
  for (const int threads : {1, 2, 4}) {
    const auto holds = [](int index) {
      if (index > 6) wait_for_interrupt();
      return index >= 5;
    };
    CHECK(find_first_in_parallel(100, threads, holds) == 5);
    CHECK(find_first_in_parallel(5, threads, holds) == 5);
  }
}

TEST_CASE("the work that follows the first index is finished, and that of later ones interrupted") {
  for (const int threads : {1, 2, 4}) {
    std::atomic<int> finished = -1;
    const auto then = [&](int index) {
      if (index > 5) wait_for_interrupt();
      finished = index;
    };
    CHECK(find_first_in_parallel(100, threads, [](int index) { return index >= 5; }, then) == 5);
    CHECK(finished == 5);
  }
}

TEST_CASE("a search for the first index can be interrupted by its caller") {
  int questions = 0;
  const Caller caller([&] { return ++questions > 1; });
  const auto endless = [](int) -> bool { wait_for_interrupt(); };
  CHECK_THROWS_AS(find_first_in_parallel(8, 2, endless), Interrupted);
}

TEST_CASE("background work that its owner drops is interrupted") {
  const int helpers = host_core_count() > 1 ? 1 : 0;
  std::atomic<int> started = 0;
  {
    const BackgroundWork endless(100, 1, [&](int) {
      ++started;
      wait_for_interrupt();
    });
    while (started < helpers) std::this_thread::yield();
  }
  CHECK(started == helpers);
}

}  // namespace
}  // namespace tp_plan::testing
