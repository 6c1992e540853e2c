#include "planner/serving/serving_file.hpp"

#include "planner/plan_file.hpp"
#include "support/command.hpp"
#include "support/servers.hpp"

namespace tp_plan::testing {
namespace {

ServingPlan with_two_pools() {
  const Plan decoding = server_of("llama-3.1-8b", "h100", "vllm", {.tp = 2});
  const Inference& lengths = inference_of(decoding.workload);
  return {.decode = {decoding, 3, {4096, 128, 0.9}},
          .prefill = Pool{server_of("llama-3.1-8b", "h100", "vllm"), 2, {16384, 16, 0.85}},
          .cluster = server_of("llama-3.1-8b", "h100", "vllm", {.tp = 8}).cluster,
          .load = {.rate = 2.5,
                   .input_len = lengths.input_len,
                   .output_len = lengths.output_len,
                   .length_spread = 0.25,
                   .shared_prefix = 0.5,
                   .seed = ~std::uint64_t{0}},
          .speculation = {3, 0.75},
          .limits = {.first_token_s = 0.5, .token_s = 0.02, .percentile = 99}};
}

TEST_CASE("a serving plan comes back from its file as it was") {
  ServingPlan plan = with_two_pools();
  for (const Arrivals arrivals : {Arrivals::Poisson, Arrivals::Closed, Arrivals::Trace}) {
    plan.load.arrivals = arrivals;
    plan.load.users = 7;
    plan.load.trace = std::make_shared<const std::vector<ServedRequest>>(
        std::vector<ServedRequest>{{0, 10, 20}, {0.125, 30, 1}});
    const Json document = serving_plan_json(plan);
    const JsonNode node = JsonNode::parse(json_text(document), "plan.json");
    REQUIRE(is_serving_plan(node));
    const ServingPlan read = read_serving_plan(node);
    CHECK(serving_plan_json(read) == document);
    CHECK(read.devices() == 8);
    CHECK(read.load.seed == plan.load.seed);
    CHECK(read.prefill.value().limits == plan.prefill.value().limits);
    CHECK(plan_fingerprint(read_plan(node)) == plan_fingerprint(plan.decode.server));
  }
  CHECK_FALSE(is_serving_plan({plan_json(plan.decode.server), "plan.json"}));
  CHECK_FALSE(is_serving_plan({Json{{"workload", 3}}, "plan.json"}));
  CHECK_FALSE(is_serving_plan({Json::array({1}), "plan.json"}));
}

TEST_CASE("a bad field of a serving plan is named") {
  const Json good = serving_plan_json(with_two_pools());
  const auto check = [&](const char* pointer, const Json& value, const Words& parts) {
    Json document = good;
    document[Json::json_pointer(pointer)] = value;
    check_refused([&] { read_serving_plan({document, "plan.json"}); }, Words{"plan.json"} + parts);
  };
  check("/serving/load/request_rate", -1, {"serving.load.request_rate"});
  check("/serving/load/concurrency", 4, {"serving.load.concurrency"});
  check("/serving/load", {{"arrivals", "burst"}}, {"requests"});
  check("/serving/load", {{"arrivals", "trace"}, {"trace", {{2, 1, 1}, {1, 1, 1}}}}, {"sort"});
  check("/serving/decode/replicas", 4, {"10 GPUs"});
  check("/serving/decode/memory_share", 1.5, {"serving.decode.memory_share"});
  check("/serving/prefill/server/workload/kv_dtype", "fp8", {"serving.prefill.server.workload"});
  check("/serving/speculation/acceptance", 2, {"serving.speculation.acceptance"});
  check("/workload/task", "infer", {"serving"});
}

}  // namespace
}  // namespace tp_plan::testing
