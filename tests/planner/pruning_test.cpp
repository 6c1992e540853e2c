#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

/// With a few layers, small nodes and little memory, so that every strategy has its uses.
SearchRequest small_space(const PlanOptions& options, std::int64_t gibibytes, int layers = 4) {
  SearchRequest request = make_request(options);
  request.cluster.device.memory_bytes = gibibytes << 30U;
  if (request.cluster.overlaps_communication()) request.cluster.links[0].devices = 2;
  request.graph.layers[1].count = layers;
  return request;
}

/// Pruning loses nothing, and no pin beats the free search.
void check_search(SearchRequest request, const std::vector<Pins>& all_pins) {
  INFO(request.graph.name, " on ", request.cluster.name);
  const SearchResult pruned = search(request);
  request.prune = false;
  const SearchResult full = search(request);
  CHECK(pruned.simulated < full.simulated / 4);
  REQUIRE(pruned.ranked.size() == full.ranked.size());
  for (int i = 0; i < length(full.ranked); ++i) {
    CHECK_MESSAGE(
        pruned.ranked[i].prediction.step_time_s == about(full.ranked[i].prediction.step_time_s),
        describe_layout(full.ranked[i].plan));
  }

  request.prune = true;
  for (const Pins& pins : all_pins) {
    request.pins = pins;
    for (const Candidate& pinned : search(request).ranked)
      CHECK_MESSAGE(
          pinned.prediction.step_time_s >= pruned.ranked.at(0).prediction.step_time_s * (1 - 1e-9),
          describe_layout(pinned.plan));
  }
}

TEST_CASE("pruned, exhaustive and pinned searches agree on dense models") {
  const std::vector<Pins> pins = {{.tp = 2},
                                  {.micro_batch = 1},
                                  {.pp = 2},
                                  {.schedule = Schedule::GPipe},
                                  {.schedule = Schedule::ZeroBubble},
                                  {.schedule = Schedule::ZeroBubbleV},
                                  {.schedule = Schedule::DualPipeV},
                                  {.virtual_stages = 2},
                                  {.zero = 0},
                                  {.zero = 2},
                                  {.zero = 3},
                                  {.recompute = Recompute::None},
                                  {.recompute = Recompute::Selective},
                                  {.recompute = Recompute::Full},
                                  {.cp = 2}};
  check_search(small_space({.model = "llama-3.2-1b", .cluster = "a100:4", .global_batch = 12}, 11),
               pins);
  check_search(small_space({.model = "gpt2", .cluster = "h100:6", .global_batch = 12}, 4), pins);
  check_search(small_space({.model = "gpt2-tiny", .cluster = "cpu:4", .global_batch = 12}, 4),
               pins);
}

TEST_CASE("and where kinds of layer take turns") {
  SearchRequest request =
      make_request({.model = "gpt-oss-20b", .cluster = "h100:4", .global_batch = 4});
  request.cluster.device.memory_bytes = std::int64_t{40} << 30U;
  request.graph.layers.erase(request.graph.layers.begin() + 5, request.graph.layers.end() - 1);
  request.pins = {.tp = 1, .cp = 1};
  check_search(request, {{.tp = 1, .pp = 2, .cp = 1}, {.tp = 1, .zero = 3, .cp = 1}});
}

TEST_CASE("and on long sequences") {
  const SearchRequest request = small_space(
      {.model = "llama-3.2-1b", .cluster = "h100:4", .seq_len = 65536, .global_batch = 1}, 40);
  check_search(request, {{.cp = 1}, {.cp = 2, .cp_exchange = ContextExchange::Ring}, {.cp = 4}});
  CHECK(search(request).ranked.at(0).plan.layout.cp > 1);
}

TEST_CASE("a cp that shares out the heads unevenly is no floor for a larger one") {
  SearchRequest request = make_request(
      {.model = "llama-3.1-70b", .cluster = "h100:48", .seq_len = 16384, .global_batch = 24});
  const double free_s = search(request).ranked.at(0).prediction.step_time_s;
  request.pins = {.tp = 2, .cp = 4};
  CHECK(free_s <= search(request).ranked.at(0).prediction.step_time_s * (1 + 1e-9));
}

TEST_CASE("they agree on mixed GPUs too") {
  const Scratch scratch;
  const std::string cluster = scratch.file("mixed.json", R"({"groups": [
    {"preset": "h100", "devices": 2, "links": {"node": {"devices": 2}}},
    {"preset": "a100", "devices": 2, "links": {"node": {"devices": 2}}, "device": {"memory": "9 GiB"}}]})");
  SearchRequest request =
      make_request({.model = "llama-3.2-1b", .cluster = cluster, .global_batch = 8});
  request.graph.layers[1].count = 4;
  check_search(request, {{.pp = 1}, {.pp = 2}, {.pp = 4}});
}

TEST_CASE("and on experts") {
  check_search(
      small_space({.model = "qwen3-30b-a3b", .cluster = "h100:4", .global_batch = 4}, 20, 2),
      {{.ep = 1}, {.ep = 2}, {.ep = 4}, {.expert_tp = 2}, {.cp = 2, .ep = 2}, {.tp = 2}});
}

TEST_CASE("and with adapters and overlap") {
  check_search(small_space({.model = "llama-3-8b",
                            .cluster = "a100:4",
                            .global_batch = 2,
                            .fine_tuning = {.lora_rank = 8, .lora_on = {"q"}},
                            .tp_overlap = true},
                           8, 2),
               {{.tp = 2}, {.zero = 3}, {.cp = 1}});
}

TEST_CASE("and under a target, whose waits for its host rule a small model's step") {
  const SearchRequest request = small_space(
      {.model = "gpt2-tiny", .cluster = "h100:4", .target = "megatron", .global_batch = 8}, 80, 24);
  check_search(request, {{.pp = 2}, {.virtual_stages = 2}});
  CHECK(search(request).simulated < 20);
}

}  // namespace
}  // namespace tp_plan::testing
