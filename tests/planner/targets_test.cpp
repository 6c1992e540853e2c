#include <algorithm>

#include "cost/frameworks/targets.hpp"
#include "cost/hardware/cluster_file.hpp"
#include "models/load_model.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/search/search.hpp"
#include "planner/target_rules.hpp"
#include "support/support.hpp"

namespace tp_plan::testing {
namespace {

SearchRequest request_for(const std::string& model, const std::string& cluster,
                          const Software& software, const Workload& workload, Pins pins = {}) {
  const Cluster hardware = load_cluster(cluster);
  return {load_model(model), hardware, fitted_target(software, hardware), workload,
          std::move(pins)};
}

Software named(const std::string& text) { return parse_software(text, "test"); }

double bytes_of(const StageMemory& stage, MemoryKind kind) {
  return static_cast<double>(stage.by_kind[ordinal(kind)]);
}

/// With the coefficients that are fitted to the sizes of buffers at 0, so that only the traits
/// count.
SearchRequest with_bare_buffers(SearchRequest request) {
  Target target = *request.target;
  for (const Coefficient coefficient : {Coefficient::NormBytes, Coefficient::WholeStateBytes})
    target.coefficients[ordinal(coefficient)] = 0;
  request.target = SharedTarget(std::move(target));
  return request;
}

TEST_CASE("every target's file is whole, in each generation") {
  const Cluster cluster = load_cluster("h100:16");
  for (const std::string& name : target_names()) {
    for (const char* generation : {"", "@2021", "@2023", "@2024", "@0.5.0"}) {
      CAPTURE(name);
      const SharedTarget target = fitted_target(named(name + generation), cluster);
      REQUIRE(target->traits.own_backend == (name == "native"));
      if (target->traits.own_backend) continue;
      CHECK(target->rules.tasks.size() == 1);
      // Those below the shares multiply a time, which none may make vanish.
      for (std::size_t coefficient = 0; coefficient <= ordinal(Coefficient::Fp8Casts);
           ++coefficient) {
        const bool is_of_training = target->rules.tasks[0] == "train";
        const auto each = static_cast<Coefficient>(coefficient);
        if (each == Coefficient::HostOptimizer && target->rules.features.empty()) continue;
        const bool is_unused =
            is_of_training
                ? each == Coefficient::DecodeAttention || each == Coefficient::CacheTransfer
                : each == Coefficient::ZeroExchange || each == Coefficient::GradientExchange ||
                      each == Coefficient::Optimizer;
        CHECK_MESSAGE((is_unused || target[each] > 0), name_of(each));
      }
    }
  }
}

TEST_CASE("a generation is chosen by year or version, and a run's settings override it") {
  CHECK(prior_target(named("megatron")).traits.flash_attention);
  CHECK_FALSE(prior_target(named("megatron@2022")).traits.flash_attention);
  CHECK(prior_target({"megatron", 2022, "", {{"flash_attention", "true"}}}).traits.flash_attention);
  CHECK(prior_target(named("trtllm@0.6.1")).traits.portable_attention);
  CHECK_FALSE(prior_target(named("trtllm@0.11.0")).traits.portable_attention);
  check_refused([] { named("megatorn"); }, {"did you mean 'megatron'"});
  check_refused([] { named("vllm@soon"); }, {"names no generation"});
}

TEST_CASE("old Megatron keeps the activations that Korthikanti et al. count") {
  // Bytes in a layer, over s·b·h: their Table 2, with 5·a·s/h = 80 for GPT-3.
  constexpr double kTp = 8;
  for (const auto& [sequence_parallel, recompute, expected] :
       {std::tuple{false, Recompute::None, 10 + ((24 + 80) / kTp)},
        std::tuple{true, Recompute::None, (34 + 80) / kTp},
        std::tuple{false, Recompute::Selective, 10 + (24 / kTp)},
        std::tuple{true, Recompute::Selective, 34 / kTp},
        std::tuple{false, Recompute::Full, 2.0}}) {
    const auto activations = [&, sp = sequence_parallel, level = recompute](int layers) {
      SearchRequest request = with_bare_buffers(
          request_for("gpt3-175b", "a100:8", named("megatron@2022"), {2048, 1, DType::Fp16},
                      {.tp = 8, .sequence_parallel = sp, .recompute = level}));
      request.graph.layers[1].count = layers;
      return bytes_of(smallest_plan(request).prediction.stages[0], MemoryKind::Activations);
    };
    CHECK((activations(48) - activations(24)) / 24 / (2048.0 * 12288) == about(expected, 0.01));
  }
}

TEST_CASE("targets hold their own bytes for each parameter") {
  const auto state_bytes = [](const Software& software, int zero) {
    const SearchRequest request =
        with_bare_buffers(request_for("llama-3-8b", "h100:8", software, {1024, 16, DType::Bf16},
                                      {.dp = 8, .micro_batch = 1, .zero = zero}));
    const StageProgram stage_program = lower(smallest_plan(request).plan).stage_programs[0];
    return static_cast<double>(stage_program.persistent_bytes) / 8.03e9;
  };
  CHECK(state_bytes(named("megatron"), 0) == about(18, 0.005));
  CHECK(state_bytes(named("megatron"), 1) == about(6 + (12.0 / 8), 0.005));
  CHECK(state_bytes({"megatron", {}, "", {{"grad_dtype", "bf16"}}}, 1) ==
        about(4 + (12.0 / 8), 0.005));
  CHECK(state_bytes(named("torchtitan"), 3) == about(16.0 / 8, 0.005));
  CHECK(state_bytes(named("fsdp"), 3) == about(16.0 / 8, 0.005));
}

TEST_CASE("layers go to stages as each target deals them") {
  const auto chunks = [](const char* model, int count, const Software& software) {
    return conventional_chunks(load_model(model), count, prior_target(software).traits);
  };
  // The embedding and the head count as one each.
  CHECK(chunks("llama-3-8b", 4, named("megatron")) == std::vector{9, 8, 8, 9});
  CHECK(chunks("llama-3-8b", 4, named("torchtitan")) == std::vector{9, 9, 8, 8});
  CHECK(chunks("deepseek-v3", 3, named("vllm")) == std::vector{21, 21, 21});
  CHECK(chunks("llama-3-8b", 2, named("nanotron")) == std::vector{19, 15});
}

TEST_CASE("Megatron pads the vocabulary for each rank") {
  for (const auto& [tp, words] : {std::pair{1, 50304}, std::pair{4, 50688}}) {
    const Plan plan = smallest_plan(request_for("gpt2", "a100:4", named("megatron"),
                                                {1024, 4, DType::Bf16}, {.tp = tp}))
                          .plan;
    CHECK(plan.graph.shape_of(plan.graph.tensors[plan.graph.loss().inputs[0]].dims).back() ==
          words);
  }
}

TEST_CASE("a search keeps to its target's rules") {
  for (const char* name : {"megatron", "deepspeed", "torchtitan", "fsdp", "nanotron", "generic"}) {
    CAPTURE(name);
    const SearchRequest request =
        request_for("llama-3-8b", "h100:16", named(name), {4096, 64, DType::Bf16});
    const std::vector<Candidate> ranked = search(request).ranked;
    REQUIRE_FALSE(ranked.empty());
    for (const auto& [plan, prediction] : ranked) {
      const Layout& layout = plan.layout;
      CHECK(prediction.fits);
      CHECK(target_obstacle(request.graph, request.target, request.workload, layout).empty());
      CHECK((layout.replicas() == 1 ||
             target_allows(request.target, &LayoutRules::zero, std::to_string(layout.zero))));
      CHECK((layout.pp == 1 ||
             target_allows(request.target, &LayoutRules::schedules, name_of(layout.schedule))));
      CHECK(target_allows(request.target, &LayoutRules::recompute, name_of(layout.recompute())));
    }
  }
}

TEST_CASE("pruning loses no target's best plan") {
  for (const auto& [model, name] :
       {std::pair{"llama-3-8b", "megatron"}, std::pair{"llama-3-8b", "torchtitan"},
        std::pair{"gpt2-xl", "deepspeed@2022"}, std::pair{"qwen3-30b-a3b", "megatron"}}) {
    CAPTURE(model);
    SearchRequest request =
        request_for(model, "h200:8", named(name), {1024, 16, DType::Bf16}, {.cp = 1});
    request.candidates = 1;
    const double pruned_s = search(request).ranked.at(0).prediction.step_time_s;
    request.prune = false;
    CHECK(pruned_s == about(search(request).ranked.at(0).prediction.step_time_s));
  }
}

TEST_CASE("on mixed GPUs, a target's faster stages get more layers") {
  const std::vector<Chunk> chunks =
      search(request_for("llama-3-8b", "h100:8+a100:8", named("megatron"), {2048, 256, DType::Bf16},
                         {.tp = 1, .pp = 2, .virtual_stages = 1}))
          .ranked.at(0)
          .plan.layout.chunks;
  CHECK(chunks[0].layers > 2 * chunks[1].layers);
}

TEST_CASE("small layers wait for the host, and large ones do not") {
  const auto host_share = [](int micro_batch) {
    const Prediction prediction =
        smallest_plan(request_for("llama-3.2-1b", "h100:1",
                                  {"megatron", {}, "", {{"cuda_graphs", "false"}}},
                                  {256, 256, DType::Bf16},
                                  {.micro_batch = micro_batch, .recompute = Recompute::None}))
            .prediction;
    const auto host =
        std::ranges::find(prediction.shares, "waiting for the host", &TimeShare::name);
    REQUIRE(host != prediction.shares.end());
    return host->seconds / prediction.step_time_s;
  };
  CHECK(host_share(1) > 0.5);
  CHECK(host_share(128) < 0.05);
}

TEST_CASE("software that is not known is taken to need more memory") {
  const auto needed = [](const char* name) {
    return smallest_plan(request_for("llama-3-8b", "h100:8", named(name), {8192, 8, DType::Bf16},
                                     {.dp = 4, .tp = 2, .zero = 1, .recompute = Recompute::None}))
        .prediction.fullest_stage()
        .needed_bytes();
  };
  CHECK(needed("generic") > needed("megatron") * 21 / 20);
}

}  // namespace
}  // namespace tp_plan::testing
