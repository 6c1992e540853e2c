#include <algorithm>
#include <string>

#include "cost/frameworks/targets.hpp"
#include "cost/price.hpp"
#include "planner/lowering/fp8_products.hpp"
#include "planner/lowering/lower.hpp"
#include "program/text.hpp"
#include "simulator/simulate.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

Plan one_layer(const std::string& family, DType dtype = DType::Bf16, int vocabulary = 32) {
  const Graph graph = config_from(R"({"model_type": ")" + family + R"(", "hidden_size": 16,
      "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32,
      "num_hidden_layers": 1, "vocab_size": )" +
                                  std::to_string(vocabulary) + "}");
  return for_gpus(HandPlan(graph, {}, 1, 4).plan, dtype);
}

/// The kinds and the labels of a block's instructions in one phase.
std::string kernels_of(const Program& program, Phase phase, const std::string& block) {
  std::string text = "\n";
  for (const Loop& loop : program.stage_programs[0].task(phase).loops) {
    if (loop.block != block) continue;
    for (const Instruction& instruction : loop.instructions) {
      text += std::string(action_name(instruction.action)) + ": " +
              replace_all(instruction.label, block + ".", "") + "\n";
    }
  }
  return text;
}

TEST_CASE("on a GPU, a layer's projections are joined and its additions are fused") {
  const Program program = lower(one_layer("llama"));
  CHECK(kernels_of(program, Phase::Forward, "decoder") == R"(
norm: attention_norm
matmul: q + k + v
rotary: q_rotary + k_rotary
attention: attention
matmul: attention_out + attention_residual
norm: mlp_norm
matmul: gate + up
activation: activation
matmul: down + mlp_residual
)");
  CHECK(kernels_of(program, Phase::Backward, "decoder") == R"(
matmul: down
matmul: down
activation_backward: activation
matmul: gate + up
matmul: gate + up
norm_backward: mlp_norm
matmul: attention_out
matmul: attention_out
attention_backward: attention
rotary: k_rotary + q_rotary
matmul: q + k + v
matmul: q + k + v
norm_backward: attention_norm
)");
}

TEST_CASE("an addition that no GEMM can take goes into the norm after it") {
  const Plan plan = one_layer("gpt2", DType::Fp32);
  const Program program = lower(plan, {.dropout = true});
  CHECK(
      kernels_of(program, Phase::Forward, "decoder").find("norm: mlp_norm + attention_residual") !=
      std::string::npos);
}

TEST_CASE("fusion saves time, and no more is saved for the backward pass") {
  for (const char* family : {"llama", "gpt2"}) {
    const Plan plan = one_layer(family);
    const Program fused = lower(plan);
    const Program plain = lower(plan, {.fuses_kernels = false});
    CHECK(predict(fused, plan.platform()).step_time_s <
          predict(plain, plan.platform()).step_time_s);
    CHECK(fused.stage_programs[0].activation_slots_bytes <=
          plain.stage_programs[0].activation_slots_bytes);
  }
}

TEST_CASE("CPU plans and other targets are not fused") {
  Plan framework = one_layer("llama");
  framework.target = fitted_target({.name = "megatron"}, framework.cluster);
  for (const Plan& plan : {framework, HandPlan(framework.graph, {}, 1, 4).plan})
    CHECK(to_text(lower(plan)) == to_text(lower(plan, {.fuses_kernels = false})));
}

TEST_CASE("a head for 50,257 classes costs about what one for 50,272 does") {
  const auto head_seconds = [](int vocabulary, int tp, bool fuses) {
    const Graph graph = config_from(R"({"model_type": "gpt2", "n_layer": 1, "vocab_size": )" +
                                    std::to_string(vocabulary) + "}");
    HandPlan hand(graph, {.tp_axes = {tp}}, 8, 1024);
    const Plan plan =
        for_gpus(hand.split("logits", {"vocab"}).split("loss", {"vocab"}).plan, DType::Bf16);
    const Program program = lower(plan, {.fuses_kernels = fuses});
    double seconds = 0;
    for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0])) {
      const Instruction& instruction = *counted.instruction;
      if (instruction.label == "head.logits" && !instruction.communicates())
        seconds += price_seconds(signature_of(instruction.action, program.mesh, plan.platform()),
                                 plan.platform());
    }
    return seconds;
  };
  for (const int tp : {2, 4}) {
    const double aligned_s = head_seconds(50'272, tp, true);
    CHECK(head_seconds(50'257, tp, true) == about(aligned_s, 0.03));
    CHECK(head_seconds(50'257, tp, false) > 1.5 * aligned_s);
  }
}

TEST_CASE("experts in fp8 are refused, and so is fp8 on a GPU that lacks it") {
  const Plan experts = for_gpus(HandPlan(small_experts(), {}, 1, 4).plan, DType::Fp8);
  check_refused([&] { check_fp8_products(experts, lower(experts)); }, {"no experts", "bf16"});
  Plan dense = one_layer("llama", DType::Fp8);
  CHECK_NOTHROW(check_fp8_products(dense, lower(dense)));
  dense.cluster.device.peak_flops[ordinal(DType::Fp8)] = 0;
  check_refused([&] { check_fp8_products(dense, lower(dense)); }, {"does not multiply in fp8"});
}

}  // namespace
}  // namespace tp_plan::testing
