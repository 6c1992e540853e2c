#include "planner/serving/iteration_costs.hpp"

#include "planner/lowering/lower.hpp"
#include "simulator/simulate.hpp"
#include "support/servers.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

ScheduledBatch decoding_batch(int sequences, double context) {
  return {.decoding = sequences, .mean_context = context};
}

ScheduledBatch prompts_batch(int prompts, std::int64_t tokens, std::int64_t cached = 0) {
  ScheduledBatch batch;
  batch.chunks.assign(prompts, {0, cached, tokens, true});
  return batch;
}

double iteration_seconds(const IterationCosts& costs, const ScheduledBatch& batch) {
  return costs.time({&batch, 1}).seconds;
}

TEST_CASE("an iteration costs what the simulator gives the same static batch") {
  struct Case {
    std::string model;
    const char* target;
    Pins pins;
  };
  for (const Case& each :
       {Case{"llama-3-8b", "vllm", {}}, Case{"llama-3-70b", "sglang", {.tp = 4}},
        Case{"mixtral-8x7b", "vllm", {.tp = 2, .ep = 2}}, Case{"gpt-oss-20b", "trtllm", {}},
        Case{"deepseek-v3", "sglang", {.tp = 8, .ep = 1}}}) {
    for (const int sequences : {1, 7, 40}) {
      CAPTURE(each.model);
      CAPTURE(sequences);
      const int devices = each.pins.tp.value_or(1);
      const SearchRequest request = make_request({.model = each.model,
                                                  .cluster = "h200:" + std::to_string(devices),
                                                  .task = "infer",
                                                  .target = each.target,
                                                  .pins = {.tp = devices, .ep = each.pins.ep},
                                                  .input_len = 1000,
                                                  .output_len = 100,
                                                  .batch = sequences});
      const Plan plan = smallest_plan(request).plan;
      const GenerationTimes whole = predict(lower(plan), plan.platform()).generation.value();
      const IterationCosts costs(plan);
      CHECK(iteration_seconds(costs, decoding_batch(sequences, 1050)) ==
            about(whole.token_s, 0.03));
      if (sequences > 8) continue;  // A static batch would read those prompts in several passes.
      CHECK(iteration_seconds(costs, prompts_batch(sequences, 1000)) ==
            about(whole.first_token_s, 0.03));
    }
  }
}

TEST_CASE("decoding rides along with a prompt, and chunks cost a little more than the whole") {
  const IterationCosts costs(server_of("llama-3-70b", "h100", "vllm", {.tp = 4}));
  ScheduledBatch mixed = prompts_batch(1, 2048);
  const double prompt_s = iteration_seconds(costs, mixed);
  const double step_s = iteration_seconds(costs, decoding_batch(32, 1000));
  mixed.decoding = 32;
  mixed.mean_context = 1000;
  CHECK(iteration_seconds(costs, mixed) > prompt_s);
  CHECK(iteration_seconds(costs, mixed) < prompt_s + (step_s / 2));

  const double second_s = iteration_seconds(costs, prompts_batch(1, 2048, 2048));
  const double whole_s = iteration_seconds(costs, prompts_batch(1, 4096));
  CHECK(second_s > prompt_s);
  CHECK(prompt_s + second_s > whole_s);
  CHECK(prompt_s + second_s < 1.15 * whole_s);
}

TEST_CASE("a decode step reads only the experts that its tokens touch") {
  const Plan server = server_of("qwen3-30b-a3b", "h200", "vllm");
  const IterationCosts costs(server);
  const double all_weights_s = 61e9 / server.cluster.device.memory_bandwidth;
  CHECK(iteration_seconds(costs, decoding_batch(1, 100)) < all_weights_s / 2);
  CHECK(iteration_seconds(costs, decoding_batch(256, 100)) > all_weights_s);
}

}  // namespace
}  // namespace tp_plan::testing
