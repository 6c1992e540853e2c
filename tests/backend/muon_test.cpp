#include <algorithm>

#include "commands/verify/verification.hpp"
#include "planner/lowering/lower.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

Plan with_muon(Plan plan) {
  plan.workload.optimizer = Optimizer::Muon;
  return plan;
}

TEST_CASE("Muon gives the numbers of one rank, however matrices and their state are sharded") {
  unsigned seed = 0;
  for (const Graph& graph : {small_gpt2(), small_experts(), small_family("deepseek_v3")}) {
    for (Layout layout : {Layout{.dp = 3, .tp_axes = {2}, .ep = 2, .expert_tp = 3},
                          Layout{.dp = 2, .tp_axes = {2, 2}, .expert_tp = 2}}) {
      layout.zero = static_cast<int>(++seed % 4);
      layout.zero_shards = layout.zero > 0 ? layout.dp : 1;
      if (!graph.has_experts()) layout.ep = layout.expert_tp = 1;
      INFO("seed ", seed);
      check_matches_unsharded(with_muon(randomly_sharded({graph, layout, 6, 8}, seed)));
    }
  }
}

TEST_CASE("verify sees a matrix that is orthogonalised wrongly") {
  const Plan plan = with_muon(HandPlan(small_llama(), {}, 2, 8).plan);
  Program program = lower(plan);
  const HostTensors reference = results_of(program);
  Task& update = *std::ranges::find(program.stage_programs[0].tasks, Phase::Update, &Task::phase);
  Loop& layers = *std::ranges::max_element(update.loops, {}, &Loop::count);
  const auto multiplies = [](const Instruction& each) {
    return action_name(each.action) == "matmul";
  };
  auto& gram = std::get<Kernel>(std::ranges::find_if(layers.instructions, multiplies)->action);
  std::get<MatmulOptions>(gram.options).scale *= 0.9;
  const Verification result = compare_tensors(reference, results_of(program));
  CHECK_FALSE(result.passed());
  CHECK(result.deviations[0].name.starts_with("weight."));
}

}  // namespace
}  // namespace tp_plan::testing
