#include <array>
#include <string>

#include "backend/runtime/generator.hpp"
#include "backend/runtime/trainer.hpp"
#include "cuda/machine.hpp"
#include "doubles/control.hpp"
#include "planner/lowering/lower.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

/// The calls of a second generation, whose graphs all exist.
doubles::Counts calls_of(std::int64_t output_len) {
  const Plan plan = for_gpus(random_serving_plan(
      small_family("deepseek_v3"), {.dp = 2, .tp_axes = {2}, .ep = 4}, 2, 1, {3, output_len}));
  Generator generator(lower(plan, {.whole_generation = true}), {}, cuda_site(1));
  generator.step(nullptr);
  const doubles::Counts before = doubles::counts();
  generator.step(nullptr);
  const doubles::Counts after = doubles::counts();
  return {.allocations = after.allocations - before.allocations,
          .kernels = after.kernels - before.kernels,
          .products = after.products - before.products,
          .collectives = after.collectives - before.collectives,
          .graph_launches = after.graph_launches - before.graph_launches};
}

/// The products, fused attentions and other kernels that one step launches on one GPU.
using Launches = std::array<std::int64_t, 3>;

Launches operator-(const Launches& all, const Launches& some) {
  return {all[0] - some[0], all[1] - some[1], all[2] - some[2]};
}

Launches launches_so_far() {
  const doubles::Counts counts = doubles::counts();
  check_machine();
  return {counts.products, counts.fused_attentions, counts.kernels};
}

Launches training_launches(const Graph& graph, DType dtype, bool fuses) {
  const Plan plan = for_gpus(HandPlan(graph, {}, 1, 8).plan, dtype);
  Trainer(lower(plan, {.fuses_kernels = fuses}), {}, cuda_site(1)).step();
  return launches_so_far();
}

/// A decode step's launches count once, when its graph is captured.
Launches decoding_launches(const Graph& graph, DType dtype, bool fuses) {
  const auto of_generation = [&](std::int64_t output_len) {
    Plan plan = for_gpus(random_serving_plan(graph, {}, 2, 1, {3, output_len}), dtype);
    plan.workload.inference.value().kv_dtype = DType::Bf16;
    Generator(lower(plan, {.whole_generation = true, .fuses_kernels = fuses}), {}, cuda_site(1))
        .step(nullptr);
    return launches_so_far();
  };
  return of_generation(2) - of_generation(1);
}

void check_layer(const std::string& family, Launches (*count)(const Graph&, DType, bool),
                 DType dtype, bool fuses, const Launches& expected) {
  const auto of_model = [&](int layers) {
    return count(config_from(R"({"model_type": ")" + family + R"(", "hidden_size": 16,
        "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 31,
        "num_hidden_layers": )" +
                             std::to_string(layers) + "}"),
                 dtype, fuses);
  };
  const Launches layer = of_model(3) - of_model(2);
  INFO(family, " in ", name_of(dtype), ": ", layer[0], ", ", layer[1], ", ", layer[2]);
  CHECK(layer == expected);
}

TEST_CASE("a layer takes the launches that the manual states") {
  using enum DType;
  check_layer("llama", training_launches, Bf16, false, {21, 2, 19});
  check_layer("llama", training_launches, Bf16, true, {12, 2, 13});
  check_layer("llama", training_launches, Fp8, true, {12, 2, 37});
  check_layer("gpt2", training_launches, Bf16, false, {18, 2, 23});
  check_layer("gpt2", training_launches, Bf16, true, {12, 2, 17});
  check_layer("llama", decoding_launches, Bf16, false, {7, 0, 10});
  check_layer("llama", decoding_launches, Bf16, true, {4, 0, 7});
  check_layer("llama", decoding_launches, Fp8, true, {4, 0, 11});
  check_layer("gpt2", decoding_launches, Bf16, false, {6, 0, 8});
  check_layer("gpt2", decoding_launches, Bf16, true, {4, 0, 6});
}

TEST_CASE("a decode step, with its experts and collectives, is one graph launch on each rank") {
  const doubles::Counts prefill = calls_of(1);
  const doubles::Counts all = calls_of(4);
  check_machine();
  CHECK(prefill.graph_launches == 0);
  CHECK(all.graph_launches == 4 * 3);
  CHECK(all.kernels == prefill.kernels);
  CHECK(all.products == prefill.products);
  CHECK(all.collectives == prefill.collectives);
  CHECK(all.allocations == 0);
}

}  // namespace
}  // namespace tp_plan::testing
