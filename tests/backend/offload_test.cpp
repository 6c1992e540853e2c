#include <nlohmann/json.hpp>

#include "backend/runtime/trainer.hpp"
#include "commands/verify/verification.hpp"
#include "planner/lowering/lower.hpp"
#include "support/command.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("offloading frees the arena, and changes no bit of the results") {
  const Layout layout{
      .dp = 2, .tp_axes = {2}, .micro_batches = 2, .chunks = {{6, 6}}, .zero = 2, .zero_shards = 2};
  for (const DType dtype : {DType::Fp32, DType::Bf16}) {
    Plan plan = for_gpus(randomly_sharded({small_gpt2(4), layout, 4, 8}, 1), dtype);
    plan.workload.optimizer = dtype == DType::Fp32 ? Optimizer::Muon : Optimizer::AdamW;
    const HostTensors reference = results_of(lower(plan));
    RankStatistics before = Trainer(lower(plan), {}).step().statistics.ranks[0];
    CHECK(before.offloaded_bytes == 0);
    for (const auto& [offload, activations] :
         {std::pair{Offload::Optimizer, false}, {Offload::All, false}, {Offload::All, true}}) {
      plan.workload.offload = offload;
      plan.workload.offload_activations = activations;
      INFO(offload_text(plan.workload), " in ", name_of(dtype));
      const Program program = lower(plan);
      CHECK(compare_tensors(reference, results_of(program)).deviations[0].error == 0);
      const RankStatistics now = Trainer(program, {}).step().statistics.ranks[0];
      CHECK(now.offloaded_bytes == program.stage_programs[0].host_bytes);
      CHECK(now.offloaded_bytes > before.offloaded_bytes);
      CHECK(now.peak_memory_bytes < before.peak_memory_bytes);
      before = now;
    }
  }
}

TEST_CASE("a run reports what each rank offloads, and its stats can be compared") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string stats = scratch.path("stats.json");
  json_of({"plan", "llama-tiny", "--cluster", "cpu:2", "--seq-len", "8", "--global-batch", "2",
           "--offload", "all", "-o", plan});
  check_holds(command({"run", plan, "--steps", "2", "-o", stats}).out, {"offloaded"});
  CHECK(JsonNode::load(stats).value()["steps"][0]["ranks"][1]["offloaded_bytes"] > 0);
  check_holds(command({"compare", plan, stats}).out, {"host_copy"});
  CHECK(json_of({"verify", plan})["passed"] == true);
}

TEST_CASE("what the ranks offload counts against this machine's memory") {
  Program program = lower(HandPlan(small_llama(), {}, 1, 4).plan);
  program.stage_programs[0].host_bytes = std::int64_t{1} << 50U;
  CHECK_THROWS_WITH_AS(Trainer(program, {}), doctest::Contains("but this machine has"), RunError);
}

}  // namespace
}  // namespace tp_plan::testing
