#include "core/parallel.hpp"

#include <stdexcept>
#include <thread>

#include "core/caller.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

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

TEST_CASE("background work that its owner drops is interrupted") {
  std::atomic<int> started = 0;
  {
    const BackgroundWork endless(100, 1, [&](int) {
      ++started;
      for (;; std::this_thread::yield()) check_interrupt();
    });
  }
  CHECK(started <= 1);
}

}  // namespace
}  // namespace tp_plan::testing
