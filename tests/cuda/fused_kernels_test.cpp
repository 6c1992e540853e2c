#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "commands/verify/verification.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cuda/machine.hpp"
#include "models/fine_tuning.hpp"
#include "models/inference.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/search.hpp"
#include "support/random_plan.hpp"

// Joined projections, epilogues and products in fp8, against Programs without them.

namespace tp_plan::testing {
namespace {

/// Its projections' widths are aligned on two ranks too, and its vocabulary is not.
Graph aligned_model(const std::string& family, const std::string& further = "") {
  return config_from(R"({"model_type": ")" + family + R"(", "hidden_size": 32, "head_dim": 8,
      "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 53,
      "intermediate_size": 48, "max_position_embeddings": 32, "pad_token_id": null)" +
                     further + "}");
}

Plan searched(const Graph& graph, const Pins& pins, const Workload& workload) {
  const int devices = pins.tp.value_or(1) * pins.pp.value_or(1) * pins.dp.value_or(1);
  Plan plan =
      search({graph, load_cluster("h100:" + std::to_string(devices)), {}, workload, pins, 1})
          .ranked.at(0)
          .plan;
  for (Tensor& tensor : plan.graph.tensors) {
    tensor.initial = Initial::Normal;
    tensor.deviation = tensor.dims.size() > 1 ? 0.15 : 0.5;
  }
  return plan;
}

/// By the kinds of kernel that have an operand with a token stride.
void add_strided_kernels(const Program& program, std::set<std::string>& kinds) {
  const auto is_strided = [](const Operand& operand) { return operand.layout.token_stride > 0; };
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const CountedInstruction& counted : counted_instructions(stage_program)) {
      const auto* kernel = std::get_if<Kernel>(&counted.instruction->action);
      if (kernel != nullptr && (std::ranges::any_of(kernel->inputs, is_strided) ||
                                std::ranges::any_of(kernel->outputs, is_strided)))
        kinds.emplace(name_of(kernel->kind));
    }
  }
}

TEST_CASE("fused kernels give the numbers of separate ones, on GPUs and on CPU ranks") {
  const Graph llama = aligned_model("llama");
  const std::vector graphs = {llama,
                              aligned_model("gpt2"),
                              aligned_model("qwen3"),
                              aligned_model("gemma2"),
                              aligned_model("gptj", R"(, "rotary_dim": 4)"),
                              fine_tuned(llama, {.lora_rank = 8}, "model")};
  const std::vector<Pins> layouts = {
      {.dp = 1, .tp = 1, .pp = 1},
      {.dp = 1, .tp = 2, .pp = 1, .recompute = Recompute::Full},
      {.dp = 2, .tp = 1, .pp = 2, .schedule = Schedule::ZeroBubble, .zero = 3}};
  std::set<std::string> kinds;
  unsigned seed = 0;
  for (const Graph& graph : graphs) {
    for (const Pins& pins : layouts) {
      for (const DType dtype : {DType::Fp32, DType::Fp16}) {
        Plan plan = searched(graph, pins, {6, 4, dtype});
        plan.workload.chunked_loss = ++seed % 3 == 0;
        plan.workload.tp_overlap = true;
        INFO("seed ", seed, ", ", describe_layout(plan));
        const HostTensors expected = results_of(lower(plan, {.fuses_kernels = false}));
        const Program program = lower(plan, {.force_tp_overlap = true});
        add_strided_kernels(program, kinds);
        for (const ExecutionContext& context : {ExecutionContext{}, cuda_site(seed)}) {
          const Verification result =
              compare_tensors(expected, results_of(program, context), dtype);
          CHECK_MESSAGE(result.passed(), result.deviations[0].name, " is off by ",
                        result.deviations[0].error);
        }
        check_machine();
      }
    }
  }
  for (const std::string kind :
       {"matmul", "attention", "attention_backward", "tiled_attention", "tiled_attention_backward",
        "rotary", "activation", "activation_backward", "norm", "norm_backward", "sum", "row_max",
        "row_sums", "cross_entropy_backward"})
    CHECK_MESSAGE(kinds.contains(kind), kind);
}

TEST_CASE("decoding with joined projections and padded logits") {
  std::set<std::string> kinds;
  unsigned seed = 0;
  for (const char* family : {"llama", "gpt2"}) {
    for (const DType dtype : {DType::Fp32, DType::Fp16}) {
      const Plan plan =
          for_gpus(random_serving_plan(aligned_model(family), {}, 3, 1, {5, 4}), dtype);
      add_strided_kernels(lower(plan), kinds);
      const Verification result = verify_against_unsharded(plan, {}, cuda_site(++seed));
      CHECK_MESSAGE(result.passed(), result.deviations[0].error);
      check_machine();
    }
  }
  for (const std::string kind : {"cache_write", "cached_attention", "row_best"})
    CHECK_MESSAGE(kinds.contains(kind), kind);
}

/// One linear operator with a bias. Its operands are the same on both devices, so that they round
/// to the same values of fp8.
Plan lone_product(int tokens, int in, int out, DType dtype) {
  const Graph graph = graph_from(R"({"dims": {"in": )" + std::to_string(in) + R"(, "out": )" +
                                 std::to_string(out) + R"(},
      "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
      "parameters": {"norm": {"dims": ["in"]}, "w": {"dims": ["out", "in"]}, "b": {"dims": ["out"]}},
      "ops": [{"name": "n", "op": "rms_norm", "inputs": ["x", "norm"]},
              {"name": "y", "op": "linear", "inputs": ["n", "w", "b"]}]})");
  return for_gpus(HandPlan(graph, {}, 1, tokens).plan, dtype);
}

TEST_CASE("a product in fp8 and its gradients round as on CPU ranks, at any size") {
  unsigned seed = 0;
  for (const auto& [tokens, in, out] :
       {std::array{16, 32, 48}, std::array{5, 19, 21}, std::array{150, 272, 130}}) {
    INFO(tokens, " x ", in, " x ", out);
    const Program program = lower(lone_product(tokens, in, out, DType::Fp8));
    HostTensors on_cpu = results_of(program);
    const Verification same =
        compare_tensors(on_cpu, results_of(program, cuda_site(++seed)), DType::Bf16);
    check_machine();
    const Verification rounded = compare_tensors(
        results_of(lower(lone_product(tokens, in, out, DType::Bf16))), on_cpu, DType::Fp8);
    CHECK(rounded.deviations[0].error < 0.2);
    CHECK(rounded.deviations[0].error > 0.02);
    CHECK(same.deviations[0].error < 0.01);
  }
}

TEST_CASE("models train and decode in fp8") {
  unsigned seed = 0;
  const auto check = [&](const Plan& plan) {
    INFO("seed ", ++seed, ", ", describe_layout(plan));
    const Verification result =
        verify_against_unsharded(plan, {.force_tp_overlap = true}, cuda_site(seed));
    CHECK_MESSAGE(result.deviations[0].error < result.tolerance / 2, result.deviations[0].name);
    check_machine();
  };
  for (const Graph& graph : {aligned_model("llama"), aligned_model("gpt2"), small_llama()}) {
    for (const int tp : {1, 2}) {
      Workload workload{8, 4};
      workload.set_precision(DType::Fp8);
      check(searched(graph, {.dp = 1, .tp = tp, .pp = 1}, workload));
      workload.inference = {5, 3};
      workload.set_precision(DType::Fp8);
      workload.inference->kv_dtype = DType::Bf16;
      check(searched(for_inference(graph, "a test"), {.dp = 1, .tp = tp, .pp = 1}, workload));
    }
  }
}

}  // namespace
}  // namespace tp_plan::testing
