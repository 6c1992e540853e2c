#include "cost/hardware/cluster_file.hpp"
#include "cost/price.hpp"
#include "planner/lowering/lower.hpp"
#include "simulator/rank_classes.hpp"
#include "simulator/replay.hpp"
#include "simulator/simulate.hpp"
#include "simulator/timeline.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

/// With tensor-parallel MLPs, on `stages` stages of a layer or two.
Program program_for(const Cluster& cluster, int tp, int stages, bool inside = false, int zero = 0) {
  Layout layout;
  layout.dp = cluster.devices / tp / stages;
  layout.tp_axes = {tp};
  layout.micro_batches = 4;
  layout.pp = stages;
  layout.chunks.assign(stages, {4 / stages});
  layout.pipelines_inside = inside;
  layout.zero = zero;
  layout.zero_shards = zero > 0 ? 2 : 1;
  HandPlan hand(small_gpt2(), layout, 4 * layout.dp, 8);
  hand.split("up", {"ffn"}).split("activation", {"ffn"}).split("down", {"ffn"});
  hand.plan.cluster = cluster;
  return lower(hand.plan);
}

double instruction_with(const Program& program, const Cluster& cluster,
                        const Stragglers& stragglers = {}, bool all_ranks = false) {
  const Simulation simulation = simulate(program, natively(cluster), all_ranks, stragglers);
  REQUIRE_FALSE(simulation.finding.has_value());
  return simulation.prediction.step_time_s;
}

TEST_CASE("each stage is priced on its own GPUs and held against their memory") {
  Cluster mixed = load_cluster("h100:8+a100-sxm-40gb:8");
  const Program program = program_for(mixed, 2, 2);
  const auto compute_s = [&](const Cluster& cluster, int stage) {
    return replay(program, natively(as_timed(cluster))).ranks[stage].compute_s;
  };
  CHECK(compute_s(mixed, 0) == about(compute_s(load_cluster("h100:16"), 0)));
  CHECK(compute_s(mixed, 1) == about(compute_s(load_cluster("a100-sxm-40gb:16"), 1)));
  CHECK(instruction_with(program, mixed, {}, true) == about(instruction_with(program, mixed)));

  const Prediction roomy = predict(program, natively(mixed));
  CHECK(roomy.stages[0].capacity_bytes == mixed.groups[0].device.memory_bytes);
  CHECK(roomy.capacity_bytes == mixed.groups[1].device.memory_bytes);
  mixed.groups[0].device.memory_bytes = roomy.stages[0].device_bytes - 1;
  const Prediction tight = predict(program, natively(mixed));
  CHECK_FALSE(tight.fits);
  CHECK(tight.fullest_stage().spare_bytes() == -1);
}

TEST_CASE("a message between groups goes at the pace of its weaker end") {
  const Cluster mixed = as_timed(cluster_from(R"({"groups": [{"preset": "h100", "devices": 8},
    {"preset": "h100", "devices": 8, "links": {"network": {"bandwidth": "1 Mb/s"}}}]})"));
  const Program program = program_for(mixed, 2, 2);
  int messages = 0;
  const auto observe = [&](const ReplayEvent& event) {
    if (event.instruction == nullptr ||
        !std::holds_alternative<Transfer>(event.instruction->action))
      return;
    ++messages;
    const Signature signature =
        signature_of(event.instruction->action, program.mesh, natively(mixed));
    CHECK(event.end_s - event.start_s ==
          about(price_seconds(signature, natively(part_of(mixed, 8, 15))), 1e-6));
  };
  CHECK_FALSE(replay(program, natively(mixed), {false, observe}).finding.has_value());
  CHECK(messages > 0);
}

TEST_CASE("steps that leave the node take turns, however far they go") {
  const Cluster cluster = cluster_from(R"({"preset": "h100", "devices": 32,
    "links": {"network": {"devices": 16}, "spine": {"oversubscription": 4}}})");
  const auto seconds = [&](const std::vector<int>& strides) {
    Loop loop;
    for (const int stride : strides) {
      Collective sum;
      sum.group.strides.push_back({2, stride});
      sum.chunk_elements = 1 << 24;
      loop.instructions.push_back(
          {sum, "", kCommStream + static_cast<int>(loop.instructions.size())});
    }
    return round_times(loop, {}, natively(as_timed(cluster))).seconds;
  };
  CHECK(seconds({16}) > 3 * seconds({8}));
  CHECK(seconds({8, 16}) == about(seconds({8}) + seconds({16})));
  CHECK(seconds({1, 16}) == about(seconds({16})));
}

TEST_CASE("stragglers cost the same whether or not every rank is replayed") {
  const Cluster cluster = as_timed(cluster_from(R"({"preset": "h100", "devices": 32, "links": {
    "node": {"devices": 4, "bandwidth": "1 GB/s"}, "network": {"bandwidth": "0.1 GB/s"}}})"));
  for (const Program& program : {program_for(cluster, 2, 1), program_for(cluster, 2, 4, false, 3),
                                 program_for(cluster, 2, 2, true, 1)}) {
    const double nominal_s = instruction_with(program, cluster);
    CHECK(instruction_with(program, cluster, {{5, 1}, {6, 1, 1}}) == about(nominal_s));
    for (const Stragglers& stragglers : {Stragglers{{13, 3}}, Stragglers{{30, 8, 1}},
                                         Stragglers{{0, 2}, {9, 50, 0}, {22, 4, 1}}}) {
      const double slowed_s = instruction_with(program, cluster, stragglers);
      CHECK(slowed_s > nominal_s * 1.001);
      CHECK(slowed_s == about(instruction_with(program, cluster, stragglers, true)));
    }
  }
}

TEST_CASE("all ranks wait for one slow device, and few need replaying") {
  const Cluster cluster = as_timed(load_cluster("h100:16384"));
  const Program program = program_for(cluster, 2, 1);
  const Stragglers one = {{9999, 2}};
  CHECK(RankClasses(program, false, one).spans().size() == 4);
  const Replay nominal = replay(program, natively(cluster));
  const Replay slowed = replay(program, natively(cluster), {.stragglers = one});
  for (const RankTimes& times : slowed.ranks) {
    CHECK(times.compute_s == about(nominal.ranks[0].compute_s * (times.rank == 9999 ? 2 : 1)));
    CHECK(times.end_s > 1.9 * nominal.ranks[0].compute_s);
  }
}

TEST_CASE("a slow link costs nothing if no step crosses it, and a slow NIC slows the spine") {
  const Cluster node = load_cluster("h100:8");
  const Program inside = program_for(node, 2, 2);
  CHECK(instruction_with(inside, node, {{3, 100, 1}}) == about(instruction_with(inside, node)));
  const Cluster leaves = cluster_from(R"({"preset": "h100", "devices": 4, "links": {
    "node": {"devices": 1}, "network": {"devices": 2}, "spine": {"oversubscription": 2}}})");
  const Program program = program_for(leaves, 2, 1);
  const InstructionPrices prices(program, natively(leaves), false, {{0, 8, 1}});
  const Instruction across{Transfer{Message{{.offset = 2}, {}, 1 << 30}, std::nullopt}};
  const Signature signature = prices.signature(across);
  CHECK(prices.seconds(across, signature, 0) ==
        about(4 * prices.seconds(across, signature, 1), 0.01));
}

TEST_CASE("simulate shows stragglers, and refuses ones that cannot be") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  const std::string trace = scratch.path("trace.json");
  check_holds(command({"plan", "gpt2-tiny", "--cluster", "h100:8+a100:8", "--pp", "2", "--tp", "1",
                       "--dp", "8", "-o", plan})
                  .out,
              {"8 × H100 SXM + 8 × A100", "GPU"});
  const Words words = {"simulate",    plan,          "--slow-device", "11=2",
                       "--slow-link", "network:3=4", "--trace",       trace};
  const Json slowed = json_of(words);
  CHECK(slowed["nominal_step_time_s"] == json_of({"simulate", plan})["prediction"]["step_time_s"]);
  CHECK(slowed["prediction"]["step_time_s"] > slowed["nominal_step_time_s"]);
  CHECK(slowed["stragglers"][1]["link"] == "network");
  check_holds(command(words).out, {"with them and", "rank 11", "network link"});
  check_holds(JsonNode::load(trace).value().dump(), {"rank 11, device 2× slower"});
  const auto refused = [&](const std::string& flag, const std::string& value,
                           const std::string& part) {
    const Reply reply = command({"simulate", plan, "--slow-device", "1=2", flag, value});
    CHECK(reply.status == 2);
    check_holds(reply.err, {flag, part});
  };
  refused("--slow-device", "16=2", "0 to 15");
  refused("--slow-device", "3", "RANK=FACTOR");
  refused("--slow-device", "3=0.5", "half the speed");
  refused("--slow-device", "1=3", "second time");
  refused("--slow-link", "netwrk:3=2", "did you mean 'network'");
  refused("--slow-link", "3=2", "LINK:RANK=FACTOR");
}

}  // namespace
}  // namespace tp_plan::testing
