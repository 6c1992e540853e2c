#include <cmath>

#include "backend/runtime/trainer.hpp"
#include "commands/common/execution_context.hpp"
#include "io/files.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/shrink.hpp"
#include "support/random_plan.hpp"
#include "support/token_data.hpp"

namespace tp_plan::testing {
namespace {

TEST_CASE("under any plan, evaluation gives a step's loss, and leaves training as it was") {
  const Scratch scratch;
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const Plan plan = random_combined_plan(seed, 8);
    const int batch = plan.workload.global_batch;
    const auto data = std::make_shared<const Dataset>(
        scratch.file("data.jsonl", random_lines(2 * batch, plan.workload.seq_len, seed)),
        DataOptions(), plan.workload.seq_len, 11, 0, lone_process());
    const StepStatistics plain = Trainer(lower(plan), {.data = data}).step().statistics;
    Trainer watched(lower(plan, {.dropout = true}), {.data = data});
    Trainer unwatched(lower(plan, {.dropout = true}), {.data = data});
    const HeldOutLoss before = watched.evaluate(*data, 0);
    CHECK(before.mean() == about(plain.loss, 1e-6));
    CHECK(before.labels == plain.labels);
    for (int step = 0; step < 2; ++step) {
      const StepStatistics expected = unwatched.step().statistics;
      const StepStatistics actual = watched.step().statistics;
      CHECK(actual.loss == expected.loss);
      CHECK(actual.gradient_norm == expected.gradient_norm);
      CHECK(watched.evaluate(*data, data->size() - 1).labels < plan.workload.seq_len);
    }
  }
}

TEST_CASE("the balancing loss and its gradients do not depend on the layout") {
  const Scratch scratch;
  int plans = 0;
  for (unsigned seed = 0; plans < 16; ++seed) {
    CAPTURE(seed);
    Plan plan = random_combined_plan(seed, 8);
    const auto moves_routing = [](const Tensor& tensor) {
      return tensor.is_adapter || (tensor.name == "router.weight" && !tensor.frozen);
    };
    if (!plan.graph.has_experts() || std::ranges::none_of(plan.graph.tensors, moves_routing))
      continue;
    ++plans;
    const auto data = std::make_shared<const Dataset>(
        scratch.file("data.jsonl", random_lines(5, plan.workload.seq_len, seed)), DataOptions(),
        plan.workload.seq_len, 11, 0, lone_process());
    const auto step_of = [&](Plan own, double weight) {
      return Trainer(program_to_run(own, {.balancing_loss = weight}, {}, {}), {.data = data})
          .step()
          .statistics;
    };
    const StepStatistics expected = step_of(unsharded(plan), 3);
    const StepStatistics actual = step_of(plan, 3);
    CHECK(actual.balancing_loss > 0);
    CHECK(actual.balancing_loss == about(expected.balancing_loss, 1e-5));
    CHECK(actual.gradient_norm == about(expected.gradient_norm, 1e-4));
    CHECK(actual.loss == step_of(plan, 0).loss);
  }
}

TEST_CASE("a step that overflows in fp16 changes nothing but the loss scale") {
  for (const Optimizer optimizer : {Optimizer::AdamW, Optimizer::Sgd, Optimizer::Muon}) {
    Plan plan = HandPlan(small_llama(), {.dp = 2, .zero = 1, .zero_shards = 2}, 2, 8).plan;
    plan.workload.set_precision(DType::Fp16);
    plan.workload.optimizer = optimizer;
    Trainer overflowing(lower(plan), {.start = {.loss_scaler = {0x1p24}}});
    StepStatistics step = overflowing.step().statistics;
    REQUIRE(step.is_skipped);
    while (step.is_skipped) step = overflowing.step().statistics;
    CHECK(step.loss_scale == std::ldexp(1, 25 - overflowing.progress().steps));
    CHECK(overflowing.progress().updates == 1);
    Trainer clean(lower(plan), {.start = {.loss_scaler = {step.loss_scale}}});
    CHECK(clean.step().statistics.gradient_norm == step.gradient_norm);
    const HostTensors expected = clean.trained_weights();
    for (const auto& [name, tensor] : overflowing.trained_weights())
      CHECK(tensor.values == expected.at(name).values);
  }
}

TEST_CASE("the loss scale doubles after 2,000 clean steps, and never falls below 1") {
  LossScaler scaler{2};
  for (int step = 1; step < 2000; ++step) scaler.adapt(false);
  CHECK(scaler.scale == 2);
  scaler.adapt(false);
  CHECK(scaler.scale == 4);
  CHECK((scaler.adapt(true) && scaler.adapt(true)));
  CHECK_FALSE(scaler.adapt(true));
}

struct TinyJob {
  TinyJob() {
    json_of({"plan", "llama-tiny", "--cluster", "cpu:1", "--seq-len", "8", "--global-batch", "2",
             "-o", plan});
  }

  Scratch scratch;
  std::string plan = scratch.path("plan.json");
  std::string data = scratch.file("data.jsonl", random_lines(7, 8));
};

TEST_CASE_FIXTURE(TinyJob, "a run on data takes an epoch, and logs each step and evaluation") {
  const std::string log = scratch.path("out/metrics.jsonl");
  const Words run = {"run",          plan,
                     "--data",       data,
                     "--eval-data",  data,
                     "--eval-every", "3",
                     "--save",       scratch.path("out"),
                     "--metrics",    log};
  const Json stats =
      json_of(run + Words{"--warmup-steps", "2", "--lr-decay", "linear", "--min-lr", "0.0002"});
  CHECK(stats["losses"].size() == 4);
  std::vector<double> rates;
  std::vector<int> evaluated;
  for (const std::string& line : split(read_text(log), '\n')) {
    const Json row = line.empty() ? Json::object() : Json::parse(line);
    if (row.contains("learning_rate"))
      rates.push_back(std::round(1e4 * row["learning_rate"].get<double>()));
    if (row.contains("eval_loss")) evaluated.push_back(row["step"]);
  }
  CHECK(rates == std::vector<double>{0, 5, 10, 6});
  CHECK(evaluated == std::vector{3, 4});
  CHECK(stats["evaluations"].size() == 2);

  // A kill leaves lines of steps that the checkpoint does not have.
  const std::string kept = read_text(log);
  write_atomically(log, kept + "{\"step\":5,\"loss\":99}\n{\"st");
  json_of(run + Words{"--resume", scratch.path("out"), "--epochs", "1.5"});
  CHECK(read_text(log).starts_with(kept + "{\"step\":5,"));
  CHECK(read_text(log).find("\"loss\":99") == std::string::npos);
}

TEST_CASE("a long run keeps only its latest steps and losses") {
  const Scratch scratch;
  const std::string plan = source_path("tests/formats/v9/plan-with-adapters.json");
  const std::string log = scratch.path("metrics.jsonl");
  const Json stats = json_of({"run", plan, "--data", scratch.file("data.jsonl", random_lines(7, 8)),
                              "--steps", "10003", "--metrics", log});
  CHECK(stats["steps"].size() == 100);
  CHECK(stats["losses"].size() == 10'000);
  CHECK(stats["first_step"] == 4);
  CHECK(stats["losses"][0] == Json::parse(split(read_text(log), '\n')[3])["loss"]);
}

TEST_CASE_FIXTURE(TinyJob, "the balancing loss is refused if nothing can follow it") {
  const std::string config = scratch.file(
      "config.json",
      R"({"model_type": "mixtral", "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2,
          "intermediate_size": 16, "vocab_size": 50, "num_hidden_layers": 1, "num_local_experts": 3})");
  json_of({"plan", config, "--cluster", "cpu:1", "--seq-len", "8", "--global-batch", "2",
           "--freeze", "token_embedding,decoder", "-o", plan});
  const Reply reply = command({"run", plan, "--balancing-loss", "0.1"});
  CHECK(reply.status == 2);
  check_holds(reply.err, {"--balancing-loss", "freeze less"});
}

TEST_CASE_FIXTURE(TinyJob, "flags that would have no effect are refused") {
  for (const Words& flags : std::vector<Words>{{"--shuffle"},
                                               {"--save-every", "2"},
                                               {"--eval-every", "2"},
                                               {"--epochs", "2"},
                                               {"--min-lr", "1e-5"},
                                               {"--loss-scale", "8"},
                                               {"--balancing-loss", "0.1"},
                                               {"--temperature", "1"},
                                               {"--overwrite"},
                                               {"--token-dtype", "uint32", "--data", data},
                                               {"--truncate", "--pack", "on", "--data", data},
                                               {"--restart-data"}}) {
    const Reply reply = command(Words{"run", plan} + flags);
    CHECK(reply.status == 2);
    check_holds(reply.err, {flags[0]});
  }
}

}  // namespace
}  // namespace tp_plan::testing
