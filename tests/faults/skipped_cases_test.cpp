#include "support/child.hpp"
#include "support/skip.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("specimen: lacks its data" * doctest::skip()) { skip_for_lack_of("a specimen"); }
TEST_CASE("specimen: fails" * doctest::skip()) { FAIL("as it must"); }

TEST_CASE("a skipped case does not hide another's failure") {
  const auto status_of = [](const std::string& cases) {
    const std::string self = std::filesystem::read_symlink("/proc/self/exe").string();
    return Child({self, "--no-skip", "--test-case=" + cases}).finish().status;
  };
  CHECK(status_of("specimen: lacks*") == 77);
  CHECK(status_of("specimen: *") == 1);
}

}  // namespace
}  // namespace tp_plan::testing
