
#include <nlohmann/json.hpp>
#include "backend/runtime/trainer.hpp"
#include "commands/verify/verification.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "simulator/simulate.hpp"
#include "support/random_plan.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("random plans of whole transformers match the unsharded model") {
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const LoweringOptions options{.dropout = seed % 5 < 2, .force_two_level = true};
    const Deviation worst = verify_against_unsharded(random_plan(seed), options).deviations.front();
    CHECK_MESSAGE(worst.error <= verify_tolerance(DType::Fp32), worst.name);
  }
}

TEST_CASE("random combinations of all strategies match the unsharded model") {
  for (unsigned seed = 0; seed < 390; ++seed) {
    const Plan drawn = seed < 300 ? random_combined_plan(seed) : random_hybrid_plan(seed);
    const Plan plan = read_plan({plan_json(drawn), "plan.json"});
    INFO("seed ", seed, ": ", describe_layout(plan));
    const LoweringOptions options{
        .dropout = seed % 5 < 2, .force_two_level = true, .force_tp_overlap = true};
    const Program program = lower(plan, options);
    const Simulation all = simulate(program, plan.platform(), true);
    REQUIRE_MESSAGE(!all.finding, all.finding->message);
    CHECK(all.prediction.step_time_s == about(predict(program, plan.platform()).step_time_s));
    const Deviation worst = verify_against_unsharded(drawn, options).deviations.front();
    CHECK_MESSAGE(worst.error <= verify_tolerance(DType::Fp32), worst.name);

    const StepStatistics measured = Trainer(program, {}).step().statistics;
    std::vector<std::int64_t> peaks(program.stages);
    for (int rank = 0; rank < program.ranks(); ++rank) {
      std::int64_t& peak = peaks[program.stage_of(rank)];
      peak = std::max(peak, measured.ranks[rank].peak_memory_bytes);
      CHECK(measured.ranks[rank].offloaded_bytes <= program.stage_program_of(rank).host_bytes);
    }
    CHECK(std::ranges::equal(peaks, all.prediction.stages, {}, {}, &StageMemory::reserved_bytes));
  }
}

TEST_CASE("the arena's high-water mark is the predicted one") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    const Plan plan = random_plan(seed);
    const Program program = lower(plan);
    const StageMemory predicted = predict(program, plan.platform()).stages[0];
    const StepStatistics measured = Trainer(program, {}).step().statistics;
    CHECK(std::ranges::max(measured.ranks, {}, &RankStatistics::peak_memory_bytes)
              .peak_memory_bytes == predicted.reserved_bytes);
    CHECK(predicted.allocated_bytes <= predicted.reserved_bytes);
  }
}

TEST_CASE("replaying all ranks gives the time of replaying one") {
  for (unsigned seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    const Plan plan = random_plan(seed);
    const Program program = lower(plan);
    const Simulation all = simulate(program, plan.platform(), true);
    REQUIRE_FALSE(all.finding.has_value());
    CHECK(all.prediction.step_time_s == about(predict(program, plan.platform()).step_time_s));
  }
}

}  // namespace
}  // namespace tp_plan::testing
