#include "planner/serving/server_memory.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "io/files.hpp"
#include "support/command.hpp"
#include "support/servers.hpp"

namespace tp_plan::testing {
namespace {

constexpr double kBytesInGib = 1 << 30;

ServerMemory at_usual_limits(const Plan& server, const Speculation& speculation = {}) {
  return server_memory(server, usual_limits(server, 1024), speculation);
}

TEST_CASE("the cache's capacity is within 3% of vLLM's start-up logs") {
  const auto path = shared_path("measurements/inference_memory.jsonl");
  if (!path) return;
  const std::map<std::string, std::string> presets = {
      {"meta-llama/Llama-3.1-8B-Instruct", "llama-3.1-8b"},
      {"Qwen/Qwen2.5-72B-Instruct", "qwen2.5-72b"},
      {"Qwen/Qwen2.5-7B-Instruct", "qwen2.5-7b"},
      {"Qwen/Qwen3-30B-A3B", "qwen3-30b-a3b"},
      {"google/gemma-2-27b-it", "gemma-2-27b"},
      {"google/gemma-3-27b-it", "gemma-3-27b"},
      {"deepseek-ai/DeepSeek-V2-Lite-Chat", "deepseek-v2-lite"},
      {"mistralai/Mixtral-8x7B-Instruct-v0.1", "mixtral-8x7b"},
      // The preset lacks the vision tower.
      {"meta-llama/Llama-4-Scout-17B-16E-Instruct",
       shared_path("samples/configs/meta-llama--Llama-4-Scout-17B-16E-Instruct.json").value_or("")},
      {"openai/gpt-oss-20b", "gpt-oss-20b"}};
  int checked = 0;
  for (const std::string& line : split(read_text(*path), '\n')) {
    if (line.empty()) continue;
    const Json log = Json::parse(line);
    const auto preset = presets.find(log["model"]);
    if (preset == presets.end() || log["dtype"] != "bfloat16" || log["kv_dtype"] != "auto" ||
        log["quantization"] == "fp8")
      continue;
    const Plan server =
        server_of(preset->second, "h100", "vllm", {.tp = log["tp"], .pp = log["pp"], .ep = 1});
    EngineLimits limits = usual_limits(server, 1024);
    limits.memory_share = log["gpu_memory_utilization"];
    const auto tokens = static_cast<double>(server_memory(server, limits).cache_tokens);
    CHECK_MESSAGE(tokens == about(log["kv_cache_tokens"], 0.03), line);
    ++checked;
  }
  CHECK(checked >= 20);
}

TEST_CASE("each engine's usual limits depend on the GPU as its own do") {
  const auto usual = [](const char* gpu, const char* target) {
    return usual_limits(server_of("llama-3.1-8b", gpu, target), 1024);
  };
  CHECK(usual("h100", "vllm") == EngineLimits{8192, 1024, 0.92});
  CHECK(usual("b200", "vllm") == EngineLimits{16384, 1024, 0.92});
  CHECK(usual("a100", "vllm") == EngineLimits{2048, 256, 0.92});
  CHECK(usual("l4", "vllm@0.19.0") == EngineLimits{2048, 256, 0.9});
  CHECK(usual("h100", "sglang").batched_tokens == 8192);
  CHECK(usual("h100", "sglang").memory_share == about(0.83, 0.01));
  CHECK(usual("h100", "trtllm") == EngineLimits{8192, 2048, 0.9});
  CHECK(usual_limits(server_of("llama-3.1-8b", "h100", "trtllm"), 20000).batched_tokens == 20000);
}

TEST_CASE("the share means what each engine means by it") {
  const auto gain = [](const char* target) {
    const Plan server = server_of("llama-3.1-8b", "h100", target);
    const ServerMemory more = server_memory(server, {8192, 256, 0.8});
    return static_cast<double>(more.cache_bytes) /
           static_cast<double>(server_memory(server, {8192, 256, 0.4}).cache_bytes);
  };
  CHECK(gain("trtllm") == about(2, 1e-6));
  CHECK(gain("vllm") > 2.9);
  // SGLang sizes its cache before it runs anything, so the budget does not enter.
  const Plan server = server_of("llama-3.1-8b", "h100", "sglang");
  CHECK(server_memory(server, {2048, 256, 0.8}).cache_bytes ==
        server_memory(server, {16384, 256, 0.8}).cache_bytes);
}

TEST_CASE("without a version, vLLM's cache is the smaller of an early and a late release's") {
  for (const int sequences : {32, 1024}) {
    const auto cache = [&](const char* target) {
      return server_memory(server_of("llama-3.1-8b", "h100", target), {8192, sequences, 0.9})
          .cache_bytes;
    };
    CHECK((cache("vllm@0.19") < cache("vllm@0.35")) == (sequences == 1024));
    CHECK(std::abs(cache("vllm") - std::min(cache("vllm@0.19"), cache("vllm@0.35"))) <= 1);
  }
}

TEST_CASE("start-ups on other GPUs, and of other releases and engines, are within 3% too") {
  const auto check = [](Plan server, double device_gib, EngineLimits limits, double cache_gib) {
    server.cluster.device.memory_bytes = std::llround(device_gib * kBytesInGib);
    CHECK_MESSAGE(static_cast<double>(server_memory(server, limits).cache_bytes) / kBytesInGib ==
                      about(cache_gib, 0.03),
                  server.cluster.device.name, " with ", server.target->title);
  };
  const auto in_awq = [](const char* model, const char* gpu, const char* target) {
    return smallest_plan(make_request({.model = model,
                                       .cluster = fmt::format("{}:1", gpu),
                                       .task = "infer",
                                       .target = target,
                                       .base_weights = "awq-int4"}))
        .plan;
  };
  check(server_of("qwen3-8b", "rtx-4090", "vllm@0.32"), 23.52, {2048, 256, 0.9}, 5.01);
  check(server_of("qwen3-8b", "rtx-4090", "vllm"), 23.52, {2048, 256, 0.92}, 5.48);
  check(in_awq("qwen3-8b", "rtx-3090", "vllm"), 23.56, {2048, 256, 0.8}, 12.17);
  // That server had no CUDA graphs, which a cap of one sequence comes nearest to.
  check(in_awq("qwen2.5-7b", "t4", "vllm@0.29"), 14.56, {8192, 1, 0.85}, 5.73);
  check(server_of("gpt-oss-20b", "a100", "vllm@0.19"), 79.25, {2048, 256, 0.65}, 36.56);
  check(server_of("qwen3-30b-a3b", "mi355x", "sglang"), 288, {16384, 2048, 0.911}, 204.63);
}

TEST_CASE("no share gives the cache more than the GPU has left") {
  for (const char* target : {"vllm", "sglang", "trtllm"}) {
    const Plan server = server_of("llama-3.1-8b", "l4", target);
    const ServerMemory all = server_memory(server, {2048, 256, 1});
    CHECK(std::abs(all.weight_bytes + all.activation_bytes + all.graph_bytes + all.other_bytes +
                   all.cache_bytes - all.device_bytes) <= 4);
    const double largest = largest_memory_share(server, {2048, 256, 1});
    CHECK(server_memory(server, {2048, 256, largest - 0.01}).cache_bytes < all.cache_bytes);
  }
  CHECK_FALSE(at_usual_limits(server_of("llama-3.1-70b", "h100", "vllm")).holds(1));
}

TEST_CASE("drafts take a layer's weights and cache") {
  const Plan server = server_of("llama-3.1-8b", "h100", "vllm");
  const ServerMemory plain = at_usual_limits(server);
  const ServerMemory drafting = at_usual_limits(server, {3, 0.8});
  CHECK(drafting.cache.block_bytes * 32 == plain.cache.block_bytes * 33);
  CHECK(static_cast<double>(drafting.weight_bytes - plain.weight_bytes) ==
        about(0.406 * kBytesInGib, 0.01));
}

TEST_CASE("windows and recurrent states stop growing") {
  const BlockPool windows = at_usual_limits(server_of("gemma-3-27b", "h200", "vllm")).cache;
  CHECK(windows.blocks_for(64) == 7);
  CHECK(windows.blocks_for(6400) == 100 + (6 * 17));
  const BlockPool states = at_usual_limits(server_of("qwen3.5-27b", "h200", "vllm")).cache;
  CHECK(states.blocks_for(832) == 4);
  CHECK(states.blocks_for(833) == 5);
  // SGLang sets the states of all its sequences aside, and so allows fewer.
  const Plan server = server_of("qwen3.5-27b", "h200", "sglang");
  CHECK(usual_limits(server, 1024).sequences < 512);
  CHECK(at_usual_limits(server).holds(100'000));
  CHECK_FALSE(server_memory(server, {8192, 2048, 0.85}).holds(1));
}

}  // namespace
}  // namespace tp_plan::testing
