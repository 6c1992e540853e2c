#include "backend/runtime/generator.hpp"
#include "backend/runtime/trainer.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "planner/lowering/lower.hpp"
#include "support/random_plan.hpp"
#include "support/token_data.hpp"

namespace tp_plan::testing {
namespace {

/// The losses and gradient norms of steps on batches with different numbers of labels, and the
/// held-out losses between them.
std::vector<double> trained_on_gpus(const Plan& plan, bool is_timed, unsigned seed) {
  const Scratch scratch;
  const auto data = std::make_shared<const Dataset>(
      scratch.file("data.jsonl", random_lines(50, plan.workload.seq_len)), DataOptions(),
      plan.workload.seq_len, 11, 0, lone_process());
  Trainer trainer(lower(plan, {.balancing_loss = 0.5}),
                  {.is_timed = is_timed, .data = data, .schedule = {.warmup_steps = 3}},
                  cuda_site(seed));
  std::vector<double> results;
  for (int step = 0; step < 3; ++step) {
    const StepStatistics statistics = trainer.step().statistics;
    results.insert(results.end(), {statistics.loss, statistics.gradient_norm});
    if (step == 1) results.push_back(trainer.evaluate(*data, 0).mean());
  }
  return results;
}

TEST_CASE("steps that run as graphs give the same bits as those that are timed") {
  std::int64_t graph_launches = 0;
  for (unsigned seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    const Plan plan = for_gpus(random_combined_plan(seed, 4));
    const std::vector<double> expected = trained_on_gpus(plan, true, seed);
    CHECK(trained_on_gpus(plan, false, seed) == expected);
    graph_launches += doubles::counts().graph_launches;
    check_machine();
  }
  CHECK(graph_launches > 30);
}

TEST_CASE(
    "a step's passes and collectives are one graph, and only the update is launched behind it") {
  const Plan plan =
      for_gpus(HandPlan(small_llama(), {.dp = 2, .micro_batches = 2}, 4, 8).plan, DType::Bf16);
  {
    const Program program = lower(plan);
    std::int64_t updates = 0;
    for (const Loop& loop : program.stage_programs[0].task(Phase::Update).loops)
      updates += loop.count * std::ssize(loop.instructions);
    Trainer trainer(program, {.is_timed = false}, cuda_site(1));
    trainer.step();
    trainer.step();
    const doubles::Counts before = doubles::counts();
    trainer.step();
    const doubles::Counts after = doubles::counts();
    CHECK(after.graph_launches - before.graph_launches == 2);
    CHECK(after.kernels - before.kernels == 2 * updates);
    CHECK(after.products == before.products);
    CHECK(after.collectives == before.collectives);
    CHECK(after.allocations == before.allocations);
  }
  check_machine();
}

TEST_CASE("a GPU's balancing loss is that of CPU ranks") {
  const Plan plan =
      for_gpus(HandPlan(small_experts("mixtral", 1), {.dp = 2, .tp_axes = {}, .ep = 2}, 4, 8).plan);
  const auto step_on = [&](const ExecutionContext& context) {
    return Trainer(lower(plan, {.balancing_loss = 3}), {}, context).step().statistics;
  };
  const StepStatistics expected = step_on({});
  const StepStatistics actual = step_on(cuda_site(1));
  CHECK(actual.balancing_loss == about(expected.balancing_loss, 1e-5));
  CHECK(actual.gradient_norm == about(expected.gradient_norm, 1e-5));
  check_machine();
}

TEST_CASE("a GPU skips a step that overflows") {
  for (const Optimizer optimizer : {Optimizer::AdamW, Optimizer::Sgd, Optimizer::Muon}) {
    Plan plan = for_gpus(HandPlan(small_llama(6, 2, 1), {}, 1, 4).plan, DType::Fp16);
    plan.workload.optimizer = optimizer;
    {
      Trainer trainer(lower(plan), {.start = {.loss_scaler = {0x1p40}}}, cuda_site(1));
      const HostTensors before = trainer.trained_weights();
      CHECK(trainer.step().statistics.is_skipped);
      for (const auto& [name, tensor] : trainer.trained_weights())
        CHECK(tensor.values == before.at(name).values);
    }
    check_machine();
  }
}

TEST_CASE("GPUs draw the tokens that CPU ranks draw, and stop with them") {
  const Plan plan = for_gpus(
      random_serving_plan(small_llama(), {.tp_axes = {2}, .chunks = {{4}}}, 2, 1, {3, 20}));
  const auto drawn = [&](const ExecutionContext& context) {
    Generator generator(lower(plan, {.whole_generation = true, .samples = true}),
                        {.is_timed = false, .sampling = {0.7, 6, 0.9}, .stop_tokens = {-1}},
                        context);
    generator.step(nullptr);
    return generator.generated();
  };
  CHECK(drawn(cuda_site(1)) == drawn({}));
  check_machine();
}

}  // namespace
}  // namespace tp_plan::testing
