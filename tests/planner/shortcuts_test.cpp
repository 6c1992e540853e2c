#include <sched.h>

#include <future>

#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "planner/confidence.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/layer_profile.hpp"
#include "planner/search/stage_memories.hpp"
#include "program/text.hpp"
#include "simulator/timeline.hpp"
#include "support/advice.hpp"
#include "support/command.hpp"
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
  const auto shared = std::make_shared<Strategies>(plan, std::make_shared<Specimen>(plan));
  for (const Layout& layout : {narrower, plan.layout}) {
    WorkProfile piecemeal(shared, layout, plan.cluster);
    for (const Recompute level : {Recompute::None, Recompute::Selective, Recompute::Full}) {
      for (const bool splits : {false, true}) {
        for (int block = 0; block < length(plan.graph.blocks); ++block) {
          INFO(plan.graph.blocks[block].name, ", ", name_of(level), ", ep ", layout.ep);
          const LayerWork alone =
              WorkProfile(plan, layout, plan.cluster).layer(block, level, splits);
          const LayerWork& own = piecemeal.layer(block, level, splits);
          CHECK(own.seconds() == about(alone.seconds()));
          CHECK(own.hidden_s == alone.hidden_s);
          CHECK(own.until_backward == alone.until_backward);
          CHECK(own.until_weights == alone.until_weights);
          CHECK(own.from_backward == alone.from_backward);
        }
      }
    }
  }
}

/// The time of each pass through the block.
std::vector<double> passes_of(int block, const std::vector<bool>& lowered, const Plan& plan) {
  const Program program = lower(plan, {.reduce_in_backward = false, .profiled_blocks = &lowered});
  const StageProgram& stage = program.stage_programs[0];
  std::vector<double> figures;
  for (const Phase phase : {Phase::Forward, Phase::Backward}) {
    for (const Loop& loop : stage.task(phase).loops) {
      if (loop.block == plan.graph.blocks[block].name)
        figures.push_back(round_times(loop, program.mesh, plan.platform()).seconds);
    }
  }
  return figures;
}

TEST_CASE("a layer that recomputes takes as long alone as among all the others") {
  const Plan whole = pinned_plan({.model = "deepseek-v3", .cluster = "h200:512"},
                                 {.tp = 2, .micro_batch = 1, .pp = 8, .ep = 8});
  WorkProfile profile(whole, whole.layout, whole.cluster);
  Plan plan = profile.plan();
  const int count = length(plan.graph.layers);
  const std::vector<bool> all(plan.graph.blocks.size(), true);
  for (const auto& [level, chunk] : {std::pair{Recompute::Selective, Chunk{count, 0, count}},
                                     std::pair{Recompute::Full, Chunk{count, count, 0}}}) {
    plan.layout.chunks = {chunk};
    for (int block = 0; block < length(all); ++block) {
      INFO(plan.graph.blocks[block].name, ", ", name_of(level));
      const std::vector<double> among_all = passes_of(block, all, plan);
      REQUIRE(among_all.size() == 2);
      CHECK(profile.layer(block, level).forward_s == about(among_all[0]));
      CHECK(profile.layer(block, level).backward_s == about(among_all[1]));
    }
  }
}

/// Pipelines with several stages alike, under each kind of schedule.
std::vector<Plan> deep_pipelines() {
  std::vector<Plan> plans;
  const PlanOptions dense{.model = "llama-3-70b", .cluster = "h200:128"};
  for (const Schedule schedule : {Schedule::OneFOneB, Schedule::Interleaved, Schedule::ZeroBubble,
                                  Schedule::ZeroBubbleV, Schedule::DualPipeV})
    plans.push_back(pinned_plan(dense, {.tp = 4, .pp = 8, .schedule = schedule}));
  plans.push_back(pinned_plan(dense, {.tp = 2, .pp = 8, .zero = 3, .recompute = Recompute::Full}));
  plans.push_back(
      pinned_plan({.model = "deepseek-v3", .cluster = "h200:512"}, {.tp = 1, .pp = 16, .ep = 8}));
  return plans;
}

TEST_CASE("a stage that is copied from its twin equals one that is lowered") {
  // With an observer, no stage is copied.
  const PassObserver observer = [](LoweringPass, const std::string&, const std::string&) {};
  for (const Plan& plan : deep_pipelines()) {
    INFO(name_of(plan.layout.schedule));
    const Program copied = lower(plan);
    const Program lowered = lower(plan, {.observer = &observer});
    CHECK((to_text(copied) == to_text(lowered)));
    for (int stage = 0; stage < plan.layout.pp; ++stage) {
      CHECK(copied.stage_programs[stage].arena_bytes() ==
            lowered.stage_programs[stage].arena_bytes());
    }
  }
}

TEST_CASE("the ends of a schedule need the same tensors as all of it, and no larger an arena") {
  for (const Plan& plan : deep_pipelines()) {
    INFO(name_of(plan.layout.schedule));
    const Prediction whole = evaluate(plan).prediction;
    StageMemories memories(plan);
    for (int stage = plan.layout.pp - 1; stage >= 0; --stage) {
      CHECK(memories.of(stage).allocated_bytes == whole.stages[stage].allocated_bytes);
      CHECK(memories.of(stage).needed_bytes() <= whole.stages[stage].needed_bytes());
    }
  }
}

TEST_CASE("a plan that is not timed gets the same verdict on its memory") {
  Plan plan = pinned_plan({.model = "llama-3-8b", .cluster = "h100:8"}, {.tp = 2, .pp = 2});
  for (const bool fits : {true, false}) {
    if (!fits) plan.cluster.device.memory_bytes /= 8;
    StageMemories memories(plan);
    const Prediction quick = evaluate_memory(plan, memories, {}).prediction;
    CHECK(quick.fits == fits);
    CHECK(margin_bytes(plan, quick) == margin_bytes(plan, evaluate(plan).prediction));
  }
}

TEST_CASE("every ranked plan has been timed, with all of its schedule") {
  const SearchResult found = search(make_request({.model = "llama-3-70b", .cluster = "h100:32"}));
  REQUIRE(found.ranked.size() > 1);
  for (const Candidate& each : found.ranked)
    CHECK(each.prediction.step_time_s == evaluate(each.plan).prediction.step_time_s);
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

TEST_CASE("an answer is the same on one core as on all") {
  for (const char* line : {"plan llama-3-70b --cluster h100:8 --fewest-devices",
                           "plan mixtral-8x7b --cluster h100:16+a100:16"}) {
    INFO(line);
    std::future<Reply> on_one_core = std::async(std::launch::async, [&] {
      cpu_set_t own{};
      CPU_SET(sched_getcpu(), &own);
      return sched_setaffinity(0, sizeof own, &own) == 0 ? command(typed(line)) : Reply{};
    });
    const Reply alone = on_one_core.get();
    REQUIRE(alone.out.find("best") != std::string::npos);
    CHECK(command(typed(line)).out == alone.out);
  }
}

}  // namespace
}  // namespace tp_plan::testing
