#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <vector>

#include "commands/verify/verification.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "cuda/machine.hpp"
#include "models/fine_tuning.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/search.hpp"
#include "support/catalogue.hpp"
#include "support/hybrid.hpp"
#include "support/random_plan.hpp"

// The CUDA backend against CPU ranks that run the same Program, and so round at the same points.

namespace tp_plan::testing {
namespace {

constexpr std::array kTypes = {DType::Fp32, DType::Bf16, DType::Fp16};

void check_matches_cpu(const Plan& plan, unsigned seed, const LoweringOptions& options = {}) {
  INFO("seed ", seed, " in ", name_of(plan.workload.dtype));
  const Program program = lower(plan, options);
  const Verification result = compare_tensors(
      results_of(program), results_of(program, cuda_site(seed)), plan.workload.dtype);
  CHECK_MESSAGE(result.passed(), result.deviations[0].name, " is off by ",
                result.deviations[0].error);
  check_machine();
}

void add_actions(const Program& program, std::set<std::string>& actions) {
  for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0]))
    actions.emplace(action_name(counted.instruction->action));
}

bool attends(const Case& tested) { return tested.op.find("attention") != std::string::npos; }

/// Portable kernels have a block for each row however many there are, and the doubles take long
/// over their barriers. So they get fewer rows.
bool has_portable_kernels(const Case& tested) {
  const Program program = lower(plan_of(tested, {}).plan);
  return std::ranges::any_of(counted_instructions(program.stage_programs[0]), [](const auto& each) {
    const auto* kernel = std::get_if<Kernel>(&each.instruction->action);
    return kernel != nullptr && is_portable(kernel->kind);
  });
}

Plan tiled(Plan plan) {
  plan.cluster.device.attention = AttentionMethod::Tiled;
  return plan;
}

TEST_CASE("each operator alone, in each type, at odd and at aligned sizes") {
  unsigned seed = 0;
  for (const Case& tested : catalogue()) {
    INFO(tested.op);
    const bool is_small = has_portable_kernels(tested);
    for (const CaseSizes& sizes :
         {CaseSizes{.heads = is_small ? 3 : 7}, CaseSizes{is_small ? 8 : 20, 32, 2, 16}}) {
      for (const DType dtype : kTypes) {
        const Plan plan = for_gpus(plan_of(tested, {1, {}, 2}, sizes).plan, dtype);
        check_matches_cpu(plan, ++seed);
        if (attends(tested) && !is_small) check_matches_cpu(tiled(plan), ++seed);
      }
    }
  }
}

TEST_CASE("rows that are longer than a block, and more rows than a grid has blocks") {
  unsigned seed = 0;
  for (const Case& tested : catalogue()) {
    INFO(tested.op);
    const bool mixes_rows =
        tested.op.starts_with(R"("linear")") || tested.op.starts_with(R"("matmul")");
    if (mixes_rows) continue;  // these are cuBLAS's, and cubic
    int rows = attends(tested) ? 270 : 700;
    if (has_portable_kernels(tested)) rows = kRecurrenceChunk + 6;
    for (const CaseSizes& sizes : {CaseSizes{2, 2100, 1, 280}, CaseSizes{rows, 9, 1, 2}}) {
      HandPlan hand = plan_of(tested, {}, sizes);
      if (attends(tested)) hand.plan.workload.global_batch = 1;
      ++seed;
      check_matches_cpu(for_gpus(hand.plan, seed % 4 < 2 ? DType::Fp32 : DType::Bf16), seed);
    }
  }
}

TEST_CASE("every strategy of every operator on 4 ranks") {
  unsigned seed = 0;
  for (const Case& tested : catalogue()) {
    INFO(tested.op);
    for (const DType dtype : {DType::Fp32, DType::Bf16}) {
      const CaseSizes sizes =
          has_portable_kernels(tested) ? CaseSizes{.seq_len = 5, .heads = 5} : CaseSizes{};
      for_each_strategy(plan_of(tested, {1, {4}, 1}, sizes), [&](const Plan& plan) {
        check_matches_cpu(for_gpus(plan, dtype), ++seed);
      });
    }
  }
}

TEST_CASE("GPT-2 and Llama steps on 4 ranks, sharded at random") {
  const Graph fusable = config_from(
      R"({"model_type": "llama", "hidden_size": 16, "num_attention_heads": 8, "head_dim": 8,
          "num_key_value_heads": 4, "num_hidden_layers": 2, "intermediate_size": 40, "vocab_size": 37})");
  std::set<std::string> actions;
  unsigned seed = 0;
  for (const Graph& graph : {small_gpt2(), small_llama(), fusable}) {
    for (const Layout& layout : {Layout{2, {2}, 2}, Layout{1, {2, 2}, 1}, Layout{1, {4}, 1}}) {
      for (const DType dtype : kTypes) {
        const Plan plan = for_gpus(randomly_sharded({graph, layout, 4, 9}, ++seed), dtype);
        const LoweringOptions options{.dropout = seed % 4 == 0, .force_two_level = true};
        check_matches_cpu(plan, seed, options);
        add_actions(lower(plan, options), actions);
      }
    }
  }
  for (const std::string_view kind : enum_names(CommKind{}))
    CHECK_MESSAGE(actions.contains(std::string(kind)) != (kind == "host_copy"), kind);
  for (const char* kind : {"attention_backward", "tiled_attention_backward", "dropout", "unpack"})
    CHECK_MESSAGE(actions.contains(kind), kind);
}

TEST_CASE("every trait of a family, whole and around a ring") {
  unsigned seed = 0;
  for (const std::string& family : unusual_families()) {
    INFO(family);
    const Graph graph = small_family(family);
    check_matches_cpu(for_gpus(HandPlan(graph, {.tp_axes = {}, .cp = 2}, 1, 16).plan), ++seed);
    // In 16 bits, one rounding can send a token to another expert, or a value past a limit.
    Plan plan = for_gpus(HandPlan(graph, {}, 1, 19).plan, DType::Fp16);
    smooth_out(plan);
    // Weights of about 1/√hidden, as larger ones magnify each rounding from GEMM to GEMM.
    for (Tensor& tensor : plan.graph.tensors) tensor.deviation = 0.18;
    check_matches_cpu(plan, ++seed);
  }
}

TEST_CASE("random combinations of all strategies") {
  std::set<std::string> actions;
  for (unsigned seed = 0; seed < 32; ++seed) {
    // In 16 bits, one rounding can send a token to another expert.
    const Plan plan =
        for_gpus(random_combined_plan(seed, 8), seed % 4 == 1 ? DType::Bf16 : DType::Fp32);
    INFO(describe_layout(plan));
    const LoweringOptions options{.force_two_level = true, .force_tp_overlap = true};
    check_matches_cpu(plan, seed, options);
    add_actions(lower(plan, options), actions);
  }
  for (const char* kind : {"merge_attention", "route_backward", "sgd"})
    CHECK_MESSAGE(actions.contains(kind), kind);
}

TEST_CASE("recurrent and sparse layers, in training and in decoding") {
  for (unsigned seed = 0; seed < hybrid_kinds().size(); ++seed) {
    check_matches_cpu(for_gpus(random_hybrid_plan(seed, 4)), seed);
    const Plan plan =
        for_gpus(random_serving_plan(small_hybrid(2, seed), serving_layouts()[1], 3, seed, {6, 5}));
    INFO("seed ", seed);
    CHECK(verify_against_unsharded(plan, {}, cuda_site(seed)).passed());
    check_machine();
  }
}

TEST_CASE("named combinations, as the search shards them") {
  const Graph fusable = small_llama(4, 2, 2, 8);
  const std::vector<std::pair<Graph, Pins>> combinations = {
      {fusable, {.tp = 2, .pp = 2, .zero = 2, .cp = 2, .cp_exchange = ContextExchange::Ring}},
      {fusable,
       {.tp = 1,
        .zero = 3,
        .recompute = Recompute::Full,
        .cp = 2,
        .cp_exchange = ContextExchange::AllToAll}},
      {fine_tuned(fusable, {.lora_rank = 2}, "model"),
       {.tp = 2, .pp = 2, .virtual_stages = 2, .zero = 3}},
      {small_experts("mixtral"), {.tp = 2, .pp = 1, .zero = 1, .ep = 2, .expert_tp = 2}},
      {small_experts("qwen3_moe", 2, 9),
       {.pp = 2, .schedule = Schedule::ZeroBubble, .cp = 2, .ep = 4}},
      {small_experts("qwen2_moe"), {.tp = 1, .pp = 1, .zero = 3, .ep = 4}},
      {fusable, {.tp = 2, .pp = 2, .schedule = Schedule::ZeroBubbleV, .zero = 1, .cp = 1}},
      {small_experts("mixtral"),
       {.tp = 2, .pp = 2, .schedule = Schedule::DualPipeV, .cp = 1, .ep = 2}}};
  unsigned seed = 0;
  for (const auto& [graph, pins] : combinations) {
    const DType dtype = graph.has_experts() ? DType::Fp32 : DType::Bf16;
    const Plan plan =
        search({graph, load_cluster("h100:8"), {}, {16, 8, dtype}, pins, 1}).ranked.at(0).plan;
    INFO(describe_layout(plan));
    check_matches_cpu(plan, ++seed);
  }
}

TEST_CASE("offload, a chunked loss, Muon and adapters on experts") {
  const Graph adapted =
      fine_tuned(small_experts("mixtral", 1, 3),
                 {.lora_rank = 2, .lora_alpha = 3, .lora_on = {"experts"}}, "model");
  const auto check = [](const Graph& graph, Layout layout, DType dtype, Offload offload,
                        unsigned seed) {
    layout.chunks = {{3, 3}};
    Plan plan = for_gpus(randomly_sharded({graph, layout, 2, 7}, seed), dtype);
    plan.workload.optimizer = Optimizer::Muon;
    plan.workload.offload = offload;
    plan.workload.offload_activations = plan.workload.chunked_loss = true;
    check_matches_cpu(plan, seed);
  };
  check(adapted, {.dp = 2, .tp_axes = {}, .ep = 2}, DType::Fp32, Offload::All, 1);
  check(small_gpt2(1), {.dp = 2, .tp_axes = {}, .zero = 3, .zero_shards = 2}, DType::Bf16,
        Offload::All, 2);
  check(small_experts("mixtral", 1, 2), {.tp_axes = {2}, .expert_tp = 2}, DType::Fp32,
        Offload::Optimizer, 4);
  const Plan serving = for_gpus(random_serving_plan(adapted, {}, 2, 1, {4, 3}));
  CHECK(verify_against_unsharded(serving, {}, cuda_site(1)).passed());
  check_machine();
}

TEST_CASE("decoding with every trait of a family, sharded at random") {
  std::vector graphs = {small_gpt2(), small_llama()};
  for (const std::string& family : unusual_families()) graphs.push_back(small_family(family));
  graphs.push_back(with_mtp(small_family("glm4_moe"), 1));
  const std::vector<Layout> layouts = serving_layouts();
  unsigned seed = 0;
  for (const Graph& graph : graphs) {
    for (const DType dtype : {DType::Fp32, DType::Fp16}) {
      ++seed;
      const Layout layout = dtype == DType::Fp32 ? layouts[seed / 2 % layouts.size()] : Layout{};
      Plan plan = for_gpus(random_serving_plan(graph, layout, 5, seed, {6, 5}), dtype);
      if (is_half(dtype)) smooth_out(plan);
      INFO("seed ", seed, ", ", describe_layout(plan));
      const Verification result = verify_against_unsharded(plan, {}, cuda_site(seed));
      CHECK_MESSAGE(result.passed(), result.deviations[0].error);
      check_machine();
    }
  }
}

TEST_CASE("decoding past the keys that its first graph was recorded for") {
  const Plan plan =
      for_gpus(random_serving_plan(small_llama(2, 1, 1), {}, 1, 1, {kCachedKeysMultiple - 2, 6}));
  CHECK(verify_against_unsharded(plan, {}, cuda_site(1)).passed());
  check_machine();
}

TEST_CASE("ranks on one GPU reduce a gradient that is larger than their scratch") {
  constexpr unsigned kOneGpu = 4;
  const Graph graph =
      graph_from(R"({"dims": {"wide": 801}, "inputs": {"x": {"dims": ["batch", "wide"]}},
      "parameters": {"w": {"dims": ["wide", "wide"]}},
      "ops": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}]})");
  check_matches_cpu(for_gpus(HandPlan(graph, {2, {}, 1}, 2).plan), kOneGpu);
}

TEST_CASE("a step repeats to the bit, however its work is scheduled") {
  const Program program =
      lower(for_gpus(randomly_sharded({small_llama(), {2, {2}, 1}, 2, 9}, 1), DType::Bf16));
  const HostTensors first = results_of(program, cuda_site(0));
  for (unsigned seed = 1; seed < 4; ++seed)
    CHECK(compare_tensors(first, results_of(program, cuda_site(seed))).deviations[0].error == 0);
}

}  // namespace
}  // namespace tp_plan::testing
