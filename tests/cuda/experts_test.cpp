#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "backend/runtime/ranks.hpp"
#include "commands/verify/verification.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "planner/lowering/lower.hpp"
#include "support/random_plan.hpp"

// The experts' kernels at sizes that reach all their paths, and what a layer of them launches.

namespace tp_plan::testing {
namespace {

struct ExpertSizes {
  int tokens, experts, top_k, outer, inner;
};

/// The router's logits are an input, so that both devices choose alike in 16 bits too.
Plan routed_by_input(const ExpertSizes& sizes, DType dtype, const Layout& layout = {}) {
  const Graph graph = graph_from(fmt::format(
      R"({{"dims": {{"experts": {}, "outer": {}, "inner": {}, "few": 4}},
      "inputs": {{"t": {{"dims": ["batch", "few"]}}, "r": {{"dims": ["batch", "experts"]}}}},
      "parameters": {{"w": {{"dims": ["outer", "few"]}},
        "u": {{"dims": ["experts", "inner", "outer"]}}, "d": {{"dims": ["experts", "outer", "inner"]}},
        "ub": {{"dims": ["experts", "inner"]}}, "db": {{"dims": ["experts", "outer"]}}}},
      "ops": [{{"name": "x", "op": "linear", "inputs": ["t", "w"]}},
        {{"name": "y", "op": "experts", "inputs": ["x", "r", "u", "d", "ub", "db"],
          "function": "gelu", "top_k": {}}}]}})",
      sizes.experts, sizes.outer, sizes.inner, sizes.top_k));
  Plan plan = for_gpus(HandPlan(graph, layout, sizes.tokens).plan, dtype);
  for (Tensor& tensor : plan.graph.tensors) tensor.deviation = 0.1;
  return plan;
}

/// On a GPU whose launches cost nothing, cuBLAS wins at any size.
Plan with_free_launches(Plan plan) {
  DeviceSpec& device = plan.cluster.device;
  device.default_rates.latency_s = 0;
  device.kernel_rates.erase(KernelKind::Matmul);
  return plan;
}

bool groups_products(const Program& program) {
  return std::ranges::any_of(counted_instructions(program.stage_programs[0]), [](const auto& each) {
    return action_name(each.instruction->action) == "expert_matmul";
  });
}

void check_experts(const Plan& plan, unsigned seed, bool is_grouped = true) {
  INFO("seed ", seed);
  const Program program = lower(plan);
  CHECK(groups_products(program) == is_grouped);
  const Verification result = compare_tensors(
      results_of(program), results_of(program, cuda_site(seed)), plan.workload.dtype);
  CHECK_MESSAGE(result.passed(), result.deviations[0].name, " is off by ",
                result.deviations[0].error);
  check_machine();
}

TEST_CASE("grouped products cover several tiles and steps, aligned or not") {
  check_experts(routed_by_input({210, 3, 2, 136, 72}, DType::Fp16), 1);
  check_experts(routed_by_input({70, 3, 2, 35, 131}, DType::Bf16), 2);
  check_experts(routed_by_input({30, 3, 2, 328, 24}, DType::Fp16), 3);
  check_experts(routed_by_input({30, 3, 2, 132, 21}, DType::Fp32), 4);
}

TEST_CASE("grouped products skip idle experts, and take more rows than were expected") {
  check_experts(routed_by_input({9, 70, 2, 8, 8}, DType::Fp16), 1);
  Plan crowded = routed_by_input({150, 4, 2, 8, 8}, DType::Fp32, {.dp = 2, .tp_axes = {}, .ep = 2});
  crowded.workload.expert_imbalance = 0.05;
  check_experts(crowded, 2);
}

TEST_CASE("choices are numbered in order across a block's rounds, so the same tokens are dropped") {
  Plan plan = routed_by_input({(kChoicesAtOnce / 4) + 50, 5, 4, 4, 4}, DType::Fp32);
  plan.workload.expert_capacity = 0.95;
  check_experts(plan, 1);
}

TEST_CASE("a call to cuBLAS for each expert gives the same numbers") {
  check_experts(with_free_launches(routed_by_input({30, 3, 2, 16, 9}, DType::Fp32)), 1, false);
}

TEST_CASE("grouped products give the numbers of the CPU's own Program") {
  Plan plan = routed_by_input({24, 5, 2, 9, 7}, DType::Fp32,
                              {.dp = 4, .tp_axes = {}, .ep = 2, .expert_tp = 2});
  const Program grouped = lower(plan);
  plan.cluster.device.kind = DeviceKind::Cpu;
  const Program plain = lower(plan);
  CHECK(groups_products(grouped));
  CHECK(!groups_products(plain));
  CHECK(compare_tensors(results_of(plain), results_of(grouped)).passed());
}

struct ExpertCalls {
  std::int64_t launches = 0;
  std::int64_t host_waits = 0;
  friend bool operator==(const ExpertCalls&, const ExpertCalls&) = default;
};

/// What the experts of one layer take on one GPU, forward and backward. All tokens choose all
/// experts.
ExpertCalls calls_of_experts(const Plan& plan) {
  const Program program = lower(plan);
  doubles::reset({});
  ExpertCalls calls;
  Ranks(program, {.gpus = &open_cuda_module()}).together([&](Executor& executor) {
    doubles::Counts before = doubles::counts();
    bool counts = false;
    executor.run({}, [&](const InstructionPosition& position) {
      const doubles::Counts now = doubles::counts();
      if (counts) {
        calls.launches += now.kernels + now.products - before.kernels - before.products;
        calls.host_waits += now.host_waits > before.host_waits ? 1 : 0;
      }
      before = now;
      counts = position.loop.instructions[position.instruction].label.ends_with(".experts");
    });
  });
  check_machine();
  return calls;
}

TEST_CASE("a layer's experts take the launches that the manual states, however many they are") {
  for (const int experts : {4, 8}) {
    const Plan plan = for_gpus(
        HandPlan(small_experts("mixtral", 1, experts, experts), {}, 1, 4).plan, DType::Bf16);
    const ExpertCalls grouped = calls_of_experts(plan);
    CHECK(grouped.launches == 22);
    CHECK(grouped.host_waits == 0);
    const ExpertCalls each = calls_of_experts(with_free_launches(plan));
    CHECK(each.launches == 13 + (9 * experts));
    CHECK(each.host_waits == 2);
  }
}

/// The counts that the host reads in a layer, over all passes.
std::size_t counts_read(const Program& program) {
  std::set<const Routing*> read;
  for (const CountedInstruction& counted : counted_instructions(program.stage_programs[0])) {
    const Action& action = counted.instruction->action;
    if (const auto* kernel = std::get_if<Kernel>(&action)) read.insert(kernel->routing.get());
    if (const auto* exchange = std::get_if<Collective>(&action))
      read.insert(exchange->routing.get());
  }
  return std::ranges::count_if(
      read, [](const Routing* each) { return each != nullptr && !each->on_device; });
}

TEST_CASE("the host reads the counts only where ranks divide the experts") {
  const Layout divided{.dp = 2, .tp_axes = {}, .ep = 2};
  const Program training = lower(routed_by_input({8, 4, 2, 8, 8}, DType::Bf16, divided));
  CHECK(groups_products(training));
  CHECK(counts_read(training) == 2);
  const auto in_prefill = [](const Layout& layout) {
    return counts_read(
        lower(for_gpus(random_serving_plan(small_experts("mixtral", 1), layout, 2, 1))));
  };
  CHECK(in_prefill({}) == 0);
  CHECK(in_prefill(divided) == 1);
}

TEST_CASE("large experts keep cuBLAS, and many small ones are grouped") {
  CHECK(!groups_products(lower(routed_by_input({8192, 8, 2, 4096, 14336}, DType::Bf16))));
  CHECK(groups_products(lower(routed_by_input({8192, 128, 8, 2048, 768}, DType::Bf16))));
}

}  // namespace
}  // namespace tp_plan::testing
