#include <nlohmann/json.hpp>

#include "commands/verify/verification.hpp"
#include "cost/frameworks/targets.hpp"
#include "models/fine_tuning.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/obstacles.hpp"
#include "simulator/simulate.hpp"
#include "support/command.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

Graph with_adapters_on(const Graph& graph, const Words& names) {
  return fine_tuned(graph, {.lora_rank = 3, .lora_alpha = 5, .lora_on = names}, "model");
}

TEST_CASE("each expert has its own A and B, and its gate and up matrices share one A") {
  constexpr std::int64_t kLayers = 2;
  constexpr std::int64_t kExperts = 5;
  const Graph base = small_experts("mixtral", kLayers, kExperts);
  const Operator& op = *std::ranges::find(base.ops, OpKind::Experts, &Operator::kind);
  const Shape shape = base.input_shape(op, kFirstExpertMatrix);
  const std::int64_t up = kLayers * kExperts * 3 * (shape[2] + (2 * shape[1]));
  const std::int64_t down = kLayers * kExperts * 3 * (shape[1] + shape[2]);
  const auto trained = [&](const Words& names) {
    return trained_parameter_count(with_adapters_on(base, names));
  };
  for (const char* name : {"gate_proj", "up_proj", "mlp.experts.gate_up_proj", "w1", "expert_up"})
    CHECK_MESSAGE(trained({name}) == up, name);
  CHECK(trained({"down_proj"}) == down);
  CHECK(trained({"experts"}) == up + down);
  CHECK(trained({"all"}) == trained({}) + up + down);
  CHECK(base_operators(with_adapters_on(base, {"all"})) == base_operators(base));
  CHECK(trained_parameter_count(with_adapters_on(small_llama(), {"all"})) ==
        trained_parameter_count(with_adapters_on(small_llama(), {})));
  check_refused([] { with_adapters_on(small_llama(), {"experts"}); }, {"names nothing"});
}

TEST_CASE("adapters on experts with biases, scales or no gate match the unsharded model") {
  unsigned seed = 0;
  for (const std::string& family : unusual_families()) {
    const Graph base = small_family(family);
    if (!base.has_experts()) continue;
    INFO(family);
    const Words names = {"experts", "expert_up", "expert_down"};
    const Graph graph = with_adapters_on(base, {names[++seed % names.size()]});
    check_matches_unsharded(HandPlan(graph, {.dp = 2, .tp_axes = {}, .ep = 2}, 3, 9).plan);
  }
  CHECK(seed > 3);
}

TEST_CASE("experts with adapters generate the tokens of the unsharded model") {
  const Graph graph = with_adapters_on(small_experts(), {"experts"});
  for (const int layout : {1, 2})
    CHECK(verify_against_unsharded(
              random_serving_plan(graph, serving_layouts()[layout], 4, 1, {6, 5}))
              .passed());
}

TEST_CASE("expert-tp refuses adapters") {
  check_holds(expert_obstacle(with_adapters_on(small_experts(), {"experts"}),
                              {.dp = 2, .tp_axes = {}, .expert_tp = 2}),
              {"expert-tp", "adapters"});
}

TEST_CASE("eager modules keep a merged copy of each layer's experts") {
  const Graph base = small_experts("mixtral", 3, 64);
  const auto activations = [&](const Words& names) {
    Plan plan = for_gpus(HandPlan(with_adapters_on(base, names), {}, 1, 4).plan, DType::Bf16);
    plan.target = fitted_target({.name = "transformers"}, plan.cluster);
    const Program program = lower(plan);
    static_cast<void>(predict(program, plan.platform()));
    std::int64_t saved = 0;
    for (const Buffer& buffer : program.stage_programs[0].buffers)
      saved += buffer.kind == MemoryKind::Activations ? buffer.bytes * buffer.copies : 0;
    return saved;
  };
  std::int64_t bytes = 0;
  for (const Tensor& tensor : base.tensors) {
    if (tensor.of_experts) bytes += element_count(base.shape_of(tensor.dims)) * 2 * 3;
  }
  CHECK(static_cast<double>(activations({"all"}) - activations({})) ==
        about(static_cast<double>(bytes), 0.02));
}

TEST_CASE("a graph whose adapters lack an input is refused") {
  Json document = *with_adapters_on(small_experts(), {"experts"}).document;
  for (Json& block : document["blocks"]) {
    for (Json& op : block["ops"]) {
      if (op["op"] == "experts") op["inputs"].erase(op["inputs"].size() - 1);
    }
  }
  check_refused([&] { graph_from(document.dump()); }, {"inputs", "experts"});
}

}  // namespace
}  // namespace tp_plan::testing
