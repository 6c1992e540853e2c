#include "backend/runtime/trainer.hpp"
#include "commands/plan/request.hpp"
#include "core/arithmetic.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cost/price.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/obstacles.hpp"
#include "support/catalogue.hpp"
#include "support/command.hpp"
#include "support/random_plan.hpp"
#include "support/support.hpp"

// What experts, context parallelism, fine-tuning and overlap promise besides the unsharded numbers.

namespace tp_plan::testing {
namespace {

/// Token 0 is the value 1 and goes to expert 0, which triples it. Token 1 is 2 and goes to expert
/// 1, which makes it 10.
HostTensors step_of_two_experts(const Layout& layout, int seq_len, const std::string& tokens,
                                std::optional<double> capacity = {}) {
  const Graph graph = graph_from(R"({"dims": {"vocab": 2, "experts": 2, "in": 1, "inner": 1},
    "inputs": {"t": {"kind": "tokens", "dims": ["seq", "batch"]}},
    "parameters": {"values": {"dims": ["vocab", "in"]}, "scores": {"dims": ["vocab", "experts"]},
      "up": {"dims": ["experts", "inner", "in"]}, "down": {"dims": ["experts", "in", "inner"]}},
    "ops": [{"name": "x", "op": "embedding", "inputs": ["t", "values"]},
      {"name": "r", "op": "embedding", "inputs": ["t", "scores"]},
      {"name": "y", "op": "experts", "inputs": ["x", "r", "up", "down"], "function": "relu", "top_k": 1}]})");
  Plan plan = HandPlan(graph, layout, layout.dp, seq_len).plan;
  plan.workload.expert_capacity = capacity;
  return first_step(plan,
                    {{"values", {{2, 1}, {1, 2}}},
                     {"scores", {{2, 2}, {1, 0, 0, 1}}},
                     {"up", {{2, 1, 1}, {1, 1}}},
                     {"down", {{2, 1, 1}, {3, 5}}}},
                    tokens);
}

const Layout kAnExpertEach{.dp = 2, .tp_axes = {}, .ep = 2};

TEST_CASE("an expert's gradient is the mean over all tokens, whatever ep is") {
  for (const Layout& layout : {kAnExpertEach, Layout{2, {}}})
    check_values(step_of_two_experts(layout, 1, "[[1], [0]]").at("grad.down"), {3, 20});
}

TEST_CASE("a rank whose expert gets no token joins every exchange, and has zero gradients") {
  const HostTensors dump = step_of_two_experts(kAnExpertEach, 2, "[[0, 0], [0, 0]]");
  check_values(dump.at("output"), {3, 3, 3, 3});
  check_values(dump.at("grad.down"), {6, 0});
}

TEST_CASE("with a capacity, a rank's later tokens for a full expert are dropped") {
  const HostTensors dump = step_of_two_experts(kAnExpertEach, 2, "[[0, 0], [0, 1]]", 1.0);
  check_values(dump.at("output"), {3, 0, 3, 10});
  check_values(dump.at("grad.down"), {3, 10});
}

TEST_CASE("the experts' exchanges and the overlapped reductions keep one order on all ranks") {
  const Plan plan =
      for_gpus(HandPlan(small_experts(), {.dp = 4, .tp_axes = {}, .ep = 2}, 4, 5).plan);
  const Program program = lower(plan);
  std::set<int> streams;
  for (const Loop& loop : program.stage_programs[0].task(Phase::Backward).loops) {
    for (const Instruction& step : loop.instructions) streams.insert(step.stream);
  }
  CHECK(streams.size() == 3);
  CHECK_FALSE(simulate(program, plan.platform(), true).finding.has_value());
}

TEST_CASE("imbalance slows the prediction only where experts are on different ranks") {
  const auto ratio = [](const Layout& layout) {
    Plan plan = for_gpus(HandPlan(small_experts("mixtral", 2, 8), layout, 4, 4096).plan);
    plan.cluster = as_timed(plan.cluster);
    const double usual_s = predict(lower(plan), plan.platform()).step_time_s;
    plan.workload.expert_imbalance = 3;
    return predict(lower(plan), plan.platform()).step_time_s / usual_s;
  };
  CHECK(ratio({4, {}}) == 1);
  CHECK(ratio({.dp = 4, .tp_axes = {}, .ep = 4}) > 1.001);
}

TEST_CASE("attention matches the unsharded result under both forms of cp, causal or not") {
  for (Case tested : catalogue()) {
    if (!tested.op.starts_with(R"("attention")")) continue;
    tested.tokens = R"("seq", "batch")";
    for (const ContextExchange exchange : {ContextExchange::Ring, ContextExchange::AllToAll}) {
      INFO(tested.op, ", ", name_of(exchange));
      const Plan plan =
          plan_of(tested, {.tp_axes = {}, .cp = 3, .cp_exchange = exchange}, {.seq_len = 12}).plan;
      // cp has no exchange for the keys of cross-attention, so it must refuse them.
      if (tested.others.find(R"(["m", "k.w"])") != std::string::npos) {
        CHECK(plan_obstacle(plan).ends_with("attends over other tokens than those of seq"));
      } else {
        check_matches_unsharded(plan);
      }
    }
  }
}

TEST_CASE("each rank of a causal ring has an equal share of attention's arithmetic, and no more") {
  const auto flops = [](int cp) {
    const Plan plan = for_gpus(HandPlan(small_llama(), {.tp_axes = {}, .cp = cp}, 1, 64).plan);
    const Program program = lower(plan);
    double sum = 0;
    for (const auto& [step, calls, task] : counted_instructions(program.stage_programs[0])) {
      Signature signature = signature_of(step->action, program.mesh, plan.platform());
      if (signature.communicates() || !is_attention(std::get<KernelKind>(signature.kind))) continue;
      signature.kind = KernelKind::Attention;
      sum += static_cast<double>(calls) * kernel_flops(signature);
    }
    return sum;
  };
  CHECK(flops(4) == about(flops(1) / 4));
}

TEST_CASE("tp overlap replaces collectives by rings where that is faster") {
  const auto best = [](bool overlap, int seq_len) {
    return search(make_request({.model = "gpt3-175b",
                                .cluster = "h100:128",
                                .seq_len = seq_len,
                                .global_batch = 16,
                                .pins = {.tp = 8,
                                         .micro_batch = 4,
                                         .sequence_parallel = true,
                                         .pp = 16,
                                         .schedule = Schedule::OneFOneB,
                                         .cp = 1},
                                .strategies = {"up=column", "down=row"},
                                .tp_overlap = overlap,
                                .candidates = 1}))
        .ranked.at(0);
  };
  const auto passes = [](const Candidate& candidate) {
    return std::ranges::count(communication_in(lower(candidate.plan), Phase::Forward, "decoder"),
                              "send_receive");
  };
  const Candidate plain = best(false, 2048);
  const Candidate overlapped = best(true, 2048);
  CHECK(passes(plain) == 0);
  CHECK(passes(overlapped) > 0);
  CHECK(overlapped.prediction.step_time_s < plain.prediction.step_time_s);
  CHECK(passes(best(true, 8)) == 0);
}

TEST_CASE("only adapters get gradients, and they start as no change to the model") {
  const Graph base = small_llama();
  const auto step = [](const Graph& graph) {
    return first_step(search({graph, load_cluster("cpu:1"), {}, {4, 1}}).ranked.at(0).plan);
  };
  const HostTensors adapted =
      step(fine_tuned(base, {.lora_rank = 2, .lora_on = {"q_proj"}}, "model"));
  check_values(adapted.at("logits"), step(base).at("logits").values);
  Words trained;
  for (const auto& [name, tensor] : adapted) {
    if (name.starts_with("grad.model.layers.1")) trained.push_back(name);
  }
  CHECK(trained == Words{"grad.model.layers.1.self_attn.q_proj.lora_A.weight",
                         "grad.model.layers.1.self_attn.q_proj.lora_B.weight"});
}

TEST_CASE("8-bit Adam is planned and verified, and refused by run") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  json_of({"plan", "gpt2-tiny", "--cluster", "cpu:1", "--optimizer", "adam8bit", "-o", plan});
  CHECK(command({"verify", plan}).status == 0);
  const Reply reply = command({"run", plan});
  CHECK(reply.status == 2);
  check_holds(reply.err, {"adam8bit", "adamw"});
}

}  // namespace
}  // namespace tp_plan::testing
