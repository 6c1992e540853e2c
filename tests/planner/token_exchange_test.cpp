#include "planner/serving/token_exchange.hpp"

#include "planner/fast_settings.hpp"
#include "planner/serving/server_memory.hpp"
#include "support/advice.hpp"
#include "support/servers.hpp"

namespace tp_plan::testing {
namespace {

Plan wide_server(const std::string& model, const std::string& gpu, const std::string& target,
                 int ranks, PlanOptions options = {}) {
  options.model = model;
  options.cluster = gpu + ":" + std::to_string(ranks);
  options.task = "infer";
  options.target = target;
  options.pins.tp = options.pins.pp = 1;
  options.pins.dp = options.pins.ep = ranks;
  Plan server = smallest_plan(make_request(options)).plan;
  server.workload.inference.value().is_under_load = true;
  return server;
}

TEST_CASE("engines exchange tokens once there are more ranks than a token has experts") {
  for (const char* target : {"vllm", "sglang", "trtllm"}) {
    for (const char* gpu : {"h100", "b200", "gb200"}) {
      CHECK(exchanges_tokens(wide_server("deepseek-v3", gpu, target, 16)));
      CHECK_FALSE(exchanges_tokens(wide_server("deepseek-v3", gpu, target, 8)));
    }
    for (const char* gpu : {"a100", "h100-pcie"})
      CHECK_FALSE(exchanges_tokens(wide_server("qwen3-30b-a3b", gpu, target, 16)));
  }
}

TEST_CASE("tokens are gathered where an engine's all-to-all cannot take the model") {
  // Its width of 2,880 suits only the one-sided kernels.
  CHECK_FALSE(exchanges_tokens(wide_server("gpt-oss-120b", "b200", "vllm", 8)));
  CHECK_FALSE(exchanges_tokens(wide_server("gpt-oss-120b", "b200", "sglang", 8)));
  CHECK(token_exchange(wide_server("gpt-oss-120b", "b200", "trtllm", 8)) ==
        TokenExchange::OneSided);
  CHECK_FALSE(exchanges_tokens(wide_server("gpt-oss-120b", "b200", "trtllm", 16)));
  CHECK_FALSE(exchanges_tokens(wide_server("deepseek-v3", "h200", "vllm", 24)));
  CHECK_FALSE(exchanges_tokens(wide_server("mixtral-8x7b", "h200", "sglang", 8)));
  const auto qwen = [](const char* target, DType dtype) {
    return token_exchange(wide_server("qwen3-30b-a3b", "b200", target, 16, {.dtype = dtype}));
  };
  CHECK(qwen("sglang", DType::Bf16) == TokenExchange::DeepEp);
  CHECK(qwen("sglang", DType::Nvfp4) == TokenExchange::DeepEpLowLatency);
  CHECK(qwen("sglang", DType::Fp8) == TokenExchange::Gather);
  CHECK(qwen("trtllm", DType::Fp16) == TokenExchange::Gather);
}

TEST_CASE("the low-latency kernels bound an iteration, and their buffers take from the cache") {
  const Plan server = wide_server("deepseek-v3", "h200", "sglang", 16);
  const Pool usual{server, 1, usual_limits(server, 1024)};
  CHECK(exchange_obstacle(usual, PoolRole::Both, {}).empty());
  check_holds(exchange_obstacle(usual, PoolRole::Decode, {4, 0.8}), {"max_sequences allows 1280"});
  CHECK(exchange_obstacle(usual, PoolRole::Prefill, {4, 0.8}).empty());
  // DeepEP lays out 1.9 GB for 128 tokens, 256 experts and a width of 7,168.
  CHECK(exchange_buffer_bytes(server, {512, 128, 0.8}, {}) == about(1.9e9, 0.02));
  CHECK(server_memory(server, {512, 512, 1}).other_bytes -
            server_memory(server, {512, 384, 1}).other_bytes ==
        about(1.9e9, 0.02));
  CHECK(routed_tokens(server, {512, 128, 0.8}, {}) == 128 * 256 / 8);
  CHECK(routed_tokens(server, {8192, 128, 0.8}, {}) == 8192);

  const Pool large{wide_server("deepseek-v3", "h200", "trtllm", 16), 1, {8192, 64, 0.9}};
  check_holds(exchange_obstacle(large, PoolRole::Both, {}), {"max_batched_tokens allows 8192"});
  CHECK(exchange_obstacle(large, PoolRole::Prefill, {}).empty());
  CHECK(exchange_obstacle(large, PoolRole::Decode, {}).empty());
}

}  // namespace
}  // namespace tp_plan::testing
