#include "planner/lowering/schedules/overlap.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "commands/common/plans.hpp"
#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "planner/lowering/lower.hpp"
#include "simulator/memory_curve.hpp"
#include "simulator/paired_passes.hpp"
#include "simulator/replay.hpp"
#include "simulator/trace.hpp"
#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

const std::string kExpertJob =
    "qwen3-30b-a3b --cluster h200:32 --target megatron --global-batch 256 --seq-len 4096 --tp 1 "
    "--cp 1 --ep 16 --expert-tp 1 --micro-batch 1";
const std::string kPairedPipeline =
    kExpertJob + " --pp 2 --virtual-stages 4 --zero 1 --recompute none";

Candidate winner_of(const std::string& line) {
  return search(make_request(options_in(line))).ranked.at(0);
}

std::int64_t pairs_of(const StageProgram& stage_program) {
  return std::ranges::count(stage_program.schedule, Tie::Beside, &ScheduleEntry::tie);
}

double exchange_seconds(const Prediction& prediction) {
  const auto found = std::ranges::find(prediction.shares, "all_to_all", &TimeShare::name);
  REQUIRE((found != prediction.shares.end()));
  return found->seconds;
}

TEST_CASE("in a pair, each exchange travels beside the other micro-batch's work") {
  const auto work = [](const char* label, std::vector<int> waits) {
    return Instruction{Reservation{}, label, kComputeStream, std::move(waits)};
  };
  const auto exchange = [](const char* label, int after) {
    Collective rows{CommKind::AllToAll, {}, DType::Bf16, 1, {}, {}};
    rows.usage = {Purpose::Experts};
    return Instruction{rows, label, kCommStream, {after}};
  };
  const std::vector<Loop> loops = {
      {.block = "",
       .instructions = {work("attention", {}), exchange("dispatch", 0), work("experts", {1}),
                        exchange("combine", 2), work("sum", {3})}},
      {.block = "",
       .instructions = {work("sum'", {}), exchange("combine'", 0), work("experts'", {1}),
                        exchange("dispatch'", 2), work("weights'", {}), work("attention'", {3})}}};
  Words on_compute;
  Words beside;
  for (const PairedStep& step : take_turns(loops[kForwardLane], loops[kBackwardLane]))
    (step.stream == kComputeStream ? on_compute : beside)
        .push_back(loops[step.lane].instructions[step.instruction].label);
  CHECK(on_compute == Words{"sum'", "attention", "experts'", "weights'", "experts", "attention'"});
  CHECK(beside == Words{"combine'", "dispatch", "dispatch'", "combine", "sum"});
}

TEST_CASE("expert_overlap hides a part of the exchange, for about one more layer's activations") {
  for (const std::string& job :
       {kPairedPipeline, kExpertJob + " --pp 1 --zero 1 --recompute none"}) {
    INFO(job);
    const Prediction on = winner_of(job).prediction;
    const Prediction off = winner_of(job + " --set expert_overlap=off").prediction;
    CHECK(exchange_seconds(on) == about(exchange_seconds(off)));
    CHECK(on.step_time_s < off.step_time_s - (0.2 * exchange_seconds(off)));
    CHECK(on.step_time_s > off.step_time_s - exchange_seconds(off));
    CHECK(on.step_time_s > exchange_seconds(on));
    const auto kept = [](const Prediction& prediction) {
      return prediction.stages[0].allocated_bytes;
    };
    constexpr int kLayers = 48;
    CHECK(kept(on) - kept(off) <
          2 * off.stages[0].by_kind[ordinal(MemoryKind::Activations)] / kLayers);
    // Without a pipeline the peak is at the loss, which runs alone.
    CHECK((job == kPairedPipeline ? kept(on) > kept(off) : kept(on) >= kept(off)));
  }
}

TEST_CASE("the passes of the warm-up and of the cool-down have no partner") {
  const Plan plan = winner_of(kPairedPipeline).plan;
  const Program program = lower(plan);
  const int passes = plan.layout.micro_batches * 4;
  CHECK(pairs_of(program.stage_programs[0]) == passes - (2 + (3 * 2) + 1));
  CHECK(pairs_of(program.stage_programs[1]) == passes - ((3 * 2) + 1));
  const Plan alone = winner_of(kExpertJob + " --pp 1 --zero 1 --recompute none").plan;
  CHECK(pairs_of(lower(alone).stage_programs[0]) == alone.layout.micro_batches - 1);
}

TEST_CASE("a replay of every rank and instruction agrees with the short one on pairs") {
  const Candidate best = winner_of(kPairedPipeline);
  const Program program = lower(best.plan);
  const Simulation all = simulate(program, best.plan.platform(), true);
  REQUIRE_FALSE(all.finding.has_value());
  CHECK(all.prediction.step_time_s == about(best.prediction.step_time_s));

  const StageProgram& first = program.stage_programs[0];
  const MemoryCurve curve(first, live_ranges(first));
  std::int64_t most_bytes = 0;
  std::int64_t instructions = 0;
  const auto hear = [&](const ReplayEvent& event) {
    if (event.rank != 0 || event.instruction == nullptr) return;
    ++instructions;
    most_bytes = std::max(most_bytes, curve.live_bytes(event.entry, event.position));
  };
  const Replay played = replay(program, best.plan.platform(),
                               {.observer = hear, .detailed_micro_batches = program.micro_batches});
  CHECK(std::ranges::max(played.ranks, {}, &RankTimes::end_s).end_s ==
        about(best.prediction.step_time_s));
  CHECK(instructions == issued_instructions(first));
  CHECK(most_bytes == std::reduce(curve.peak().begin(), curve.peak().end()));
}

TEST_CASE("a pair whose passes depend on each other is refused") {
  const Plan plan = winner_of(kExpertJob + " --pp 1 --zero 1 --set expert_overlap=off").plan;
  Program program = lower(plan);
  program.stage_programs[0].schedule[1].tie = Tie::Beside;
  const Simulation simulation = simulate(program, plan.platform());
  CHECK((simulation.finding && simulation.finding->check == Check::Structure));
}

TEST_CASE("each target overlaps only where its software does") {
  const auto overlap = [](const std::string& line) { return overlap_of(winner_of(line).plan); };
  const std::string dense = "llama-3-8b --cluster h100:8 --tp 2 --pp 4 --target ";
  CHECK(overlap(dense + "megatron --virtual-stages 2").messaging == Messaging::Overlapped);
  CHECK(overlap(dense + "torchtitan --schedule zbv").messaging == Messaging::Overlapped);
  for (const char* flags :
       {"megatron --schedule 1f1b", "megatron@2023 --virtual-stages 2",
        "megatron --virtual-stages 2 --set pipeline_overlap=off", "torchtitan --schedule 1f1b"})
    CHECK_MESSAGE(overlap(dense + flags).messaging == Messaging::Batched, flags);
  CHECK(overlap(dense + "deepspeed").messaging == Messaging::InTurn);
  CHECK(overlap(dense + "native --virtual-stages 2").messaging == Messaging::InTurn);

  for (const char* flags :
       {" --pp 2 --schedule 1f1b", " --pp 1 --zero 3", " --pp 1 --recompute full"})
    CHECK_FALSE_MESSAGE(overlap(kExpertJob + flags).pairs_passes, flags);
  const auto under = [&](const std::string& target) {
    return overlap(replace_all(kExpertJob, "megatron", target) +
                   " --pp 2 --zero 1 --recompute none");
  };
  CHECK_FALSE(under("megatron@2025 --virtual-stages 2").pairs_passes);
  CHECK_FALSE(under("generic --schedule dualpipev").pairs_passes);
  CHECK(under("generic --schedule dualpipev --set expert_overlap=on").pairs_passes);
}

TEST_CASE("pairs are drawn in the trace and in the report, and their plan is exported") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const Json answer = planned(kPairedPipeline + " -o " + plan);
  CHECK(answer["settings"]["expert_overlap"] == true);
  CHECK(answer["settings"]["pipeline_overlap"] == true);
  CHECK(command({"report", plan, "-o", scratch.path("report.html")}).status == 0);
  CHECK(command({"export", plan}).out.find("--overlap-moe-expert-parallel-comm") !=
        std::string::npos);

  const Plan loaded = load_plan(plan);
  const Json trace = Json::parse(perfetto_trace(lower(loaded), loaded.platform(), false, {}));
  std::map<std::pair<int, int>, double> free_us;  // by rank and track
  for (const Json& event : trace["traceEvents"]) {
    if (event["ph"] != "X") continue;
    double& own_us = free_us[{event["pid"].get<int>(), event["tid"].get<int>()}];
    REQUIRE(event["ts"].get<double>() >= own_us - 1e-3);
    own_us = event["ts"].get<double>() + event["dur"].get<double>();
  }
  CHECK(free_us.contains({1, 2 + kExchangeStream}));
}

TEST_CASE("an overlap that is asked for is in the plan, or is refused with its reason") {
  const std::string demand = " --set expert_overlap=on";
  CHECK(overlap_of(winner_of(kExpertJob + demand).plan).pairs_passes);
  const auto refuses = [](const std::string& line, const std::string& reason) {
    check_refused([&] { winner_of(line); }, {reason});
  };
  refuses(kExpertJob + demand + " --recompute full", "no full recomputation");
  refuses(kExpertJob + demand + " --pp 2 --schedule 1f1b", "under the schedule 1f1b");
  refuses("llama-3-8b --cluster h100:8 --target megatron" + demand, "a model with experts");
  refuses("nemotron-3-nano --cluster h100:32 --target megatron" + demand, "plain layers");
  refuses(kExpertJob + " --pp 2 --virtual-stages 2 --set pipeline_overlap=off",
          "at least 3 stages");
  refuses("llama-3-8b --cluster h100:8 --pp 4 --schedule dualpipev --global-batch 6",
          "needs 8 micro-batches");
  refuses("llama-3-8b --cluster h100:8 --target torchtitan --schedule zbv --recompute full",
          "allows no recomputation");
  refuses("llama-3-8b --cluster h100:8 --schedule zbv --virtual-stages 3", "contradicts");
}

}  // namespace
}  // namespace tp_plan::testing
