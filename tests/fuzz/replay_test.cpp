#include "fuzz/samples.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("the fuzzer's seeds are read, and what it has found is read or refused") {
  const Scratch scratch;
  for (const fuzz::FuzzTarget& target : fuzz::fuzz_targets()) {
    const fuzz::Samples seeds = fuzz::seeds_of(target);
    CHECK_MESSAGE(!seeds.empty(), target.name);
    for (const auto& seed : seeds) {
      INFO(seed.first);
      CHECK(target.read(seed.second, scratch.path()) > 0);
    }
    for (const auto& finding : fuzz::findings_of(target)) {
      INFO(finding.first);
      CHECK_NOTHROW(target.read(finding.second, scratch.path()));
    }
  }
}

}  // namespace
}  // namespace tp_plan::testing
