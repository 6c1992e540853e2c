#include <fmt/format.h>

#include "backend/runtime/ranks.hpp"
#include "commands/verify/generation_check.hpp"
#include "commands/verify/verification.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "planner/lowering/lower.hpp"
#include "program/attention.hpp"
#include "support/random_plan.hpp"

// Attention to a KV cache that is split over the keys, and a cache in fp8.

namespace tp_plan::testing {
namespace {

/// One layer of attention between an embedding and a head, which keeps a long prefill quick.
Graph attention_of(int kv_heads, int group, int head_size, const std::string& rules = "") {
  return config_from(fmt::format(
      R"({{"model_type": "mistral", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 31,
           "num_hidden_layers": 1, "num_key_value_heads": {}, "num_attention_heads": {},
           "head_dim": {}{}}})",
      kv_heads, kv_heads * group, head_size, rules));
}

Plan decoding_plan(const Graph& graph, int batch, int input_len, DType dtype,
                   const Layout& layout = {}) {
  Plan plan = for_gpus(random_serving_plan(graph, layout, batch, 1, {input_len, 4}), dtype);
  if (is_half(dtype)) smooth_out(plan);
  return plan;
}

void check_decoding(const Plan& plan, unsigned seed) {
  INFO("seed ", seed);
  const Verification result = inference_of(plan.workload).kv_dtype == DType::Fp8
                                  ? verify_fp8_cache(plan, {}, cuda_site(seed), {})
                                  : verify_against_unsharded(plan, {}, cuda_site(seed));
  CHECK_MESSAGE(result.passed(), result.deviations[0].error);
  check_machine();
}

Plan with_fp8_cache(Plan plan) {
  plan.workload.inference->kv_dtype = DType::Fp8;
  return plan;
}

TEST_CASE("splits are merged, for wide heads, large groups and sequences that end early") {
  check_decoding(decoding_plan(attention_of(1, 18, 72), 2, 64, DType::Fp16), 1);
  check_decoding(decoding_plan(attention_of(2, 1, 266), 2, 65, DType::Fp32), 2);
  check_decoding(
      decoding_plan(attention_of(1, 2, 8, R"(, "sliding_window": 70)"), 2, 90, DType::Fp32), 3);
}

TEST_CASE("sinks, caps, ALiBi, chunks and latents hold across splits") {
  const auto longer = [](const std::string& family) {
    Graph graph = small_family(family);
    for (Operator& op : graph.ops) {
      if (!op.attends()) continue;
      ScoreRules& rules = op.as<AttentionAttributes>().scores;
      if (rules.window > 0) rules.window = 66;
      if (rules.chunk > 0) rules.chunk = 66;
    }
    return graph;
  };
  unsigned seed = 0;
  for (const char* family : {"gpt_oss", "gemma2", "mpt", "llama4_text", "deepseek_v3"})
    check_decoding(decoding_plan(longer(family), 1, 65, DType::Fp32), ++seed);
}

TEST_CASE("a cache in fp8 is rounded and read as on a CPU") {
  check_decoding(with_fp8_cache(decoding_plan(attention_of(1, 2, 72), 2, 66, DType::Fp32)), 1);
  check_decoding(with_fp8_cache(decoding_plan(attention_of(2, 2, 16), 2, 7, DType::Bf16)), 2);
  check_decoding(with_fp8_cache(decoding_plan(attention_of(2, 2, 6), 2, 7, DType::Fp16)), 3);
  check_decoding(with_fp8_cache(decoding_plan(small_family("deepseek_v3"), 3, 6, DType::Fp32,
                                              {.tp_axes = {2}, .ep = 2})),
                 4);
}

TEST_CASE("a cache in fp8 moves the logits, but by less than one of its roundings") {
  const Plan plan = with_fp8_cache(decoding_plan(small_llama(), 2, 7, DType::Fp32));
  const double error = verify_against_unsharded(plan, {}, cuda_site(1)).deviations[0].error;
  check_machine();
  CHECK(error > verify_tolerance(DType::Fp32));
  CHECK(error < 0x1p-4);
}

TEST_CASE("longer splits keep the blocks few, and the workspace holds any of them") {
  for (const AttentionSize& size :
       {AttentionSize{1, 40'000, 8, 4, 128}, AttentionSize{37, 3000, 1, 40, 576, 512}}) {
    for (std::int64_t batch = 1; batch <= size.batch; batch += 3) {
      for (std::int64_t keys = 1; keys <= size.seq; keys += 97) {
        AttentionSize shard = size;
        shard.batch = batch;
        const CacheSplits splits(shard, keys);
        REQUIRE(splits.count * splits.keys_each >= keys);
        REQUIRE(batch * size.kv_heads * size.group * splits.count * (size.value_size + 1) <=
                CacheSplits::workspace(size));
      }
    }
  }
  CHECK(CacheSplits({1, 4096, 8, 4, 128}, 4096).blocks() == 512);
  CHECK(CacheSplits({64, 4096, 8, 4, 128}, 4096).keys_each == CacheSplits::kMostKeys);
}

/// The launches of attention in one decode step, which are counted as its graph is recorded.
std::int64_t attention_launches(int input_len) {
  Program program = lower(decoding_plan(attention_of(1, 2, 8), 1, input_len, DType::Bf16));
  for (Task& task : program.stage_programs[0].tasks) {
    for (Loop& loop : task.loops) {
      for (Instruction& instruction : loop.instructions) {
        // This takes no kernel.
        if (action_name(instruction.action) != "cached_attention")
          instruction.action = host_copy({0}, {0}, 0, Purpose::Tensor);
      }
    }
  }
  doubles::reset({});
  Ranks(program, {.gpus = &open_cuda_module()}).together([](Executor& executor) {
    executor.run({}, {}, {Pass::Decode});
  });
  check_machine();
  const doubles::Counts counts = doubles::counts();
  CHECK(counts.graph_launches > 0);
  return counts.kernels + counts.products;
}

TEST_CASE("attention to a cache takes one launch, and a second if there are splits to merge") {
  CHECK(attention_launches(9) == 1);
  CHECK(attention_launches(900) == 2);
}

}  // namespace
}  // namespace tp_plan::testing
