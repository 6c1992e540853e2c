#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"
#include "planner/search/layer_profile.hpp"
#include "support/support.hpp"

// What the search leaves out to save time must not change what it finds.

namespace tp_plan::testing {
namespace {

Plan pinned_plan(const PlanOptions& options, const Pins& pins) {
  SearchRequest request = make_request(options);
  request.pins = pins;
  request.candidates = 1;
  return search(request).ranked.at(0).plan;
}

TEST_CASE("a layer's profile does not depend on which others are lowered with it") {
  const Plan plan = pinned_plan({.model = "deepseek-v3", .cluster = "h200:512"},
                                {.tp = 2, .micro_batch = 1, .pp = 8, .ep = 8});
  Layout narrower = plan.layout;
  narrower.ep = 4;
  const auto shared = std::make_shared<Specimen>(plan);
  for (const Layout& layout : {narrower, plan.layout}) {
    WorkProfile piecemeal(shared, layout, plan.cluster);
    for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      for (const bool splits : {false, true}) {
        const std::vector<LayerWork> whole =
            WorkProfile(plan, layout, plan.cluster).layers(level, splits);
        for (int block = 0; block < length(whole); ++block) {
          INFO(plan.graph.blocks[block].name, ", ", name_of(level), ", ep ", layout.ep);
          const LayerWork& own = piecemeal.layers(level, splits)[block];
          CHECK(own.seconds() == about(whole[block].seconds()));
          CHECK(own.hidden_s == whole[block].hidden_s);
          CHECK(own.until_backward == whole[block].until_backward);
          CHECK(own.until_weights == whole[block].until_weights);
          CHECK(own.from_backward == whole[block].from_backward);
        }
      }
    }
  }
}

TEST_CASE("a plan has the same memory if it is not timed, and is timed if it fits") {
  Plan plan = pinned_plan({.model = "llama-3-8b", .cluster = "h100:8"}, {.tp = 2, .pp = 2});
  for (const bool fits : {true, false}) {
    if (!fits) plan.cluster.device.memory_bytes /= 8;
    const Prediction full = evaluate(plan).prediction;
    const Prediction quick = evaluate_if_fitting(plan, {}).prediction;
    CHECK(quick.fits == fits);
    CHECK(margin_bytes(plan, quick) == margin_bytes(plan, full));
    CHECK(quick.step_time_s == (fits ? full.step_time_s : 0));
  }
}

TEST_CASE("a search for any plan ends sooner, with one that keeps its headroom") {
  SearchRequest request = make_request({.model = "llama-3-70b", .cluster = "h100:32"});
  const SearchResult full = search(request);
  request.takes_first = true;
  const SearchResult first = search(request);
  REQUIRE(first.ranked.size() == 1);
  CHECK(margin_bytes(first.ranked[0].plan, first.ranked[0].prediction) >= 0);
  CHECK(first.simulated < full.simulated);
}

}  // namespace
}  // namespace tp_plan::testing
