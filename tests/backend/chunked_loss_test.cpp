#include "commands/verify/verification.hpp"
#include "models/fine_tuning.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/chunked_operators.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/obstacles.hpp"
#include "support/command.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

Plan with_chunked_loss(Plan plan) {
  plan.workload.chunked_loss = true;
  return plan;
}

TEST_CASE("a chunked loss gives the logits, the loss and the gradients of a whole one") {
  const Graph capped = config_from(
      R"({"model_type": "gemma2", "hidden_size": 16, "num_attention_heads": 6, "head_dim": 8,
          "num_key_value_heads": 6, "num_hidden_layers": 1, "intermediate_size": 23, "vocab_size": 37,
          "final_logit_softcapping": 2})");
  const std::vector graphs = {
      small_gpt2(), capped, with_mtp(small_family("glm4_moe"), 1),
      fine_tuned(small_llama(), {.lora_rank = 4, .lora_on = {"logits"}}, "model"),
      fine_tuned(capped, {.lora_rank = 4, .lora_on = {"v", "logits"}}, "model")};
  const std::vector<std::pair<Layout, int>> layouts = {
      {{}, 3},
      {{2, {2}, 2}, 11},
      {{.tp_axes = {2}, .cp = 2}, 20},
      {{.tp_axes = {}, .cp = 2, .cp_exchange = ContextExchange::AllToAll}, 13}};
  unsigned seed = 0;
  for (const Graph& graph : graphs) {
    for (const auto& [layout, seq_len] : layouts) {
      const Plan whole =
          randomly_sharded({graph, layout, 3 * layout.micro_batches, seq_len}, ++seed);
      INFO("seed ", seed, ", ", describe_layout(whole));
      REQUIRE(plan_obstacle(with_chunked_loss(whole)) ==
              "");  // NOLINT(readability-container-size-empty): to show it
      const Verification result =
          compare_tensors(results_of(lower(whole)), results_of(lower(with_chunked_loss(whole))));
      CHECK_MESSAGE(result.passed(), result.deviations[0].name);
    }
  }
}

TEST_CASE("the memory of a chunked loss does not grow with the sequence") {
  constexpr std::int64_t kClasses = 50'000;
  const Graph graph = config_from(
      R"({"model_type": "llama", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1,
          "intermediate_size": 16, "vocab_size": 50000})");
  const auto stage = [&](int seq_len) {
    return lower(with_chunked_loss(HandPlan(graph, {}, 1, seq_len).plan)).stage_programs[0];
  };
  constexpr std::int64_t kChunkBytes = 2048 * kClasses * 4;
  for (const int seq_len : {8192, 65'536}) {
    // A chunk's logits and their gradient are alive together.
    CHECK(stage(seq_len).arena_bytes() > 2 * kChunkBytes);
    CHECK(stage(seq_len).arena_bytes() < 3 * kChunkBytes);
  }
}

TEST_CASE("the search fits a plan that has no room for whole logits") {
  const Words job = {"plan",          "llama-3.2-1b", "--cluster", "h100:1",         "--target",
                     "native",        "--seq-len",    "262144",    "--global-batch", "1",
                     "--chunked-loss"};
  const auto status = [&](const char* value) {
    Words words = job;
    words.emplace_back(value);
    return command(words).status;
  };
  CHECK(status("on") == 0);
  CHECK(status("off") != 0);
}

TEST_CASE("a loss that cannot be cut along the sequence says why") {
  const auto obstacle = [](const std::string& tokens, const std::string& ops) {
    return chunked_loss_obstacle(graph_from(
        R"({"dims": {"in": 3, "classes": 5}, "parameters": {"w": {"dims": ["classes", "in"]}},
            "inputs": {"x": {"dims": [)" +
        tokens + R"(, "in"]}, "t": {"kind": "labels", "dims": [)" + tokens + R"(]}}, "ops": [)" +
        ops + R"(, {"name": "loss", "op": "cross_entropy", "inputs": ["y", "t"]}]})"));
  };
  const std::string linear = R"({"name": "y", "op": "linear", "inputs": ["x", "w"])";
  CHECK(obstacle(R"("batch", "seq")", linear + "}").empty());
  check_holds(obstacle(R"("batch")", linear + "}"), {"without a sequence"});
  check_holds(obstacle(R"("batch", "seq")", linear + R"(, "dropout": 0.1})"),
              {"main.y has dropout"});
  check_holds(
      obstacle(R"("batch", "seq")",
               R"({"name": "y", "op": "matmul", "inputs": ["x", "w"], "equation": "bsi,ci->bsc"})"),
      {"main.y is neither linear"});
}

TEST_CASE("a chunked loss takes inputs that have the batch first") {
  const Graph graph = graph_from(
      R"({"dims": {"in": 3, "classes": 5}, "parameters": {"w": {"dims": ["classes", "in"]}},
          "inputs": {"x": {"dims": ["batch", "seq", "in"]}, "t": {"kind": "labels", "dims": ["batch", "seq"]}},
          "ops": [{"name": "y", "op": "linear", "inputs": ["x", "w"]},
                  {"name": "loss", "op": "cross_entropy", "inputs": ["y", "t"]}]})");
  for (unsigned seed = 0; seed < 12; ++seed)
    check_matches_unsharded(with_chunked_loss(randomly_sharded({graph, {2, {2}, 1}, 5, 7}, seed)));
}

}  // namespace
}  // namespace tp_plan::testing
