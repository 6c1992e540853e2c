#include <algorithm>
#include <set>

#include "cost/frameworks/targets.hpp"
#include "planner/lowering/lower.hpp"
#include "program/text.hpp"
#include "simulator/simulate.hpp"
#include "support/random_plan.hpp"

namespace tp_plan::testing {
namespace {

/// A stem, then three layers of one GEMM each, and the loss.
HandPlan gemm_layers(const Layout& layout) {
  return {
      graph_from(
          R"({"dims": {"in": 8, "hidden": 16}, "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
    "blocks": {"stem": {"parameters": {"w": {"dims": ["hidden", "in"]}}, "ops": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}]},
               "layer": {"parameters": {"w": {"dims": ["hidden", "hidden"]}}, "ops": [{"name": "z", "op": "linear", "inputs": ["input", "w"]}]},
               "head": {"ops": [{"name": "loss", "op": "mean_square", "inputs": ["input"]}]}},
    "layers": [{"block": "stem"}, {"block": "layer", "repeat": 3}, {"block": "head"}]})"),
      layout, layout.dp * layout.micro_batches, 4};
}

/// The layers take their input split by tokens, and so gather it for a GEMM that is split by
/// columns.
Plan gathering_layers() {
  HandPlan hand = gemm_layers({.tp_axes = {2}});
  hand.split("z", {"hidden.2"}).shard("z", {"seq"});
  hand.plan.workload.tp_overlap = true;
  return for_gpus(hand.plan);
}

Plan under(const std::string& target, Plan plan) {
  plan.target = fitted_target({.name = target}, plan.cluster);
  return plan;
}

struct PassEffect {
  std::string before;
  std::string after;
};

/// The first rewrite by the pass whose text starts with `heading` and changes.
PassEffect effect_of(LoweringPass pass, const Plan& plan, const std::string& heading) {
  PassEffect effect;
  const PassObserver observer = [&](LoweringPass ran, const std::string& before,
                                    const std::string& after) {
    if (ran == pass && before != after && before.starts_with(heading) && effect.before.empty())
      effect = {"\n" + before, "\n" + after};
  };
  lower(plan, {.force_tp_overlap = true, .observer = &observer});
  return effect;
}

/// The lines that a pass on a whole stage has added or changed.
std::string new_lines(const PassEffect& effect) {
  const Words before = split(effect.before, '\n');
  std::string text = "\n";
  for (const std::string& line : split(effect.after, '\n')) {
    if (std::ranges::count(before, line) == 0) text += std::string(trimmed(line)) + "\n";
  }
  return text;
}

Plan engine_plan() {
  Graph graph = small_llama();
  graph.trained_seq_len = 1024;
  return under("vllm", for_gpus(random_serving_plan(graph, {.tp_axes = {}, .chunks = {{4}}}, 1, 0),
                                DType::Bf16));
}

Plan column_layers() {
  HandPlan hand = gemm_layers({.tp_axes = {2}});
  hand.split("z", {"hidden.2"}).shard("z", {"replicated"});
  return for_gpus(hand.plan);
}

TEST_CASE("a Program prints its buffers, tasks and schedule") {
  CHECK("\n" + to_text(lower(gemm_layers(
                                 {.tp_axes = {}, .micro_batches = 2, .pp = 2, .chunks = {{1}, {4}}})
                                 .plan)
                           .stage_programs[0]) ==
        R"(
buffers:
  %0: 256 B of workspace, persistent at 0  # gradient norm
  %1: 256 B of activations, slot 0 at 0  # stem.y
  %2: 256 B of activations, slot 1 at 0  # stem.y
  %3: 512 B of weights, persistent at 256  # stem.w
  %4: 512 B of gradients, persistent at 768  # stem.w
  %5: 512 B of optimizer, persistent at 1280  # stem.w
  %6: 512 B of optimizer, persistent at 1792  # stem.w
  %7: 2 x 256 B of activations, persistent at 2304 2560  # x
  %8: 256 B of workspace, scratch  # x for stem.y
task 0, forward of chunk 0:
  stem 0:
    0: matmul %7, %3 -> %1 fp32[4, 1, 16]  # stem.y
task 1, backward of chunk 0:
  stem 0:
    0: matmul %2, %7 -> +%4 fp32[16, 8]  # stem.y
task 2, send_output of chunk 0:
  once:
    0: send %1, 256 B to rank+1  # the pipeline's activations
task 3, receive_gradient of chunk 0:
  once:
    0: receive %2, 256 B from rank+1  # the pipeline's gradients
task 4, prepare:
  once:
    0: zero -> %0 fp32[]  # gradient norm
task 5, reduce:
  stem 0:
    0: square_sum %4 -> +%0 fp32[]  # stem.w
  once:
    0: all_reduce %0 -> %0, 4 B over 2 ranks 1 apart  # gradient norm
task 6, update:
  stem 0:
    0: adamw %0 -> +%4 fp32[128], +%5 fp32[128], +%6 fp32[128], +%3 fp32[128]  # stem.w
schedule: 4(0) 0(0) 2(0) 0(1) 2(1) 3(0) 1(0) 3(1) 1(1) 5(0) 6(0)
)");
}

TEST_CASE("tp rings turn an all-gather into messages between pieces of its GEMM") {
  const PassEffect effect = effect_of(LoweringPass::TpRings, gathering_layers(), "layer");
  CHECK(effect.before == R"(
layer 0 to 2:
  0: all_gather %2 -> %18, 256 B over 2 ranks 1 apart  # input for layer.z
  1: matmul %18, %14 -> %19 fp32[4, 1, 16/0]  # layer.z
  2: all_to_all %19 -> %20, 128 B over 2 ranks 1 apart  # layer.z
  3: unpack %20 -> %2[layer+1] fp32[4/0, 1, 16]  # layer.z
)");
  CHECK(effect.after == R"(
layer 0 to 2:
  0: copy %2 -> %18{0} fp32[32]  # input for layer.z
  1: send %18{0}, 128 B to ring+1; receive %18{1}, 128 B from ring+1  # input for layer.z
  2: matmul %18{0}, %14 -> %19{0} fp32[2, 1, 16/0]  # layer.z
  3: matmul %18{1}, %14 -> %19{1} fp32[2, 1, 16/0]  # layer.z
  4: all_to_all %19 -> %20, 128 B over 2 ranks 1 apart  # layer.z
  5: unpack %20 -> %2[layer+1] fp32[4/0, 1, 16]  # layer.z
)");
}

/// A framework overlaps only under sequence parallelism, so these layers have a norm.
Plan normed_layers(const std::string& target) {
  HandPlan hand(
      graph_from(
          R"({"dims": {"in": 8, "hidden": 16}, "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
    "blocks": {"stem": {"parameters": {"w": {"dims": ["hidden", "in"]}}, "ops": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}]},
               "layer": {"parameters": {"g": {"dims": ["hidden"]}, "w": {"dims": ["hidden", "hidden"]}},
                         "ops": [{"name": "n", "op": "rms_norm", "inputs": ["input", "g"]}, {"name": "z", "op": "linear", "inputs": ["n", "w"]}]},
               "head": {"ops": [{"name": "loss", "op": "mean_square", "inputs": ["input"]}]}},
    "layers": [{"block": "stem"}, {"block": "layer", "repeat": 3}, {"block": "head"}]})"),
      {.tp_axes = {2}}, 1, 4);
  hand.split("n", {"seq"}).shard("n", {"seq"}).split("z", {"hidden.2"}).shard("z", {"seq"});
  hand.plan.workload.tp_overlap = true;
  return under(target, for_gpus(hand.plan));
}

TEST_CASE("a framework's all-gather is covered by the FLOPs of the GEMM after it") {
  const std::string covered =
      new_lines(effect_of(LoweringPass::CoverTpCollectives, normed_layers("generic"), "layer"));
  CHECK(std::ranges::count(covered, '\n') == 2);
  CHECK(covered.ends_with("256 B over 2 ranks 1 apart, covered by 1024 FLOPs  # n for layer.z\n"));
}

TEST_CASE("Megatron's CUDA graphs hold the layers, and torchtitan's the whole step") {
  const auto replayed_blocks = [](const std::string& target) {
    std::set<std::string> blocks;
    const Program program = lower(normed_layers(target));
    for (const Task& task : program.stage_programs[0].tasks) {
      for (const Loop& loop : task.loops) {
        if (std::ranges::any_of(loop.instructions, &Instruction::is_replayed))
          blocks.insert(loop.block);
      }
    }
    return blocks;
  };
  CHECK(replayed_blocks("megatron") == std::set<std::string>{"layer"});
  CHECK(replayed_blocks("torchtitan").contains("head"));
  CHECK(replayed_blocks("fsdp").empty());
}

TEST_CASE("under eager modules, a gradient is allocated just before it is computed") {
  const Plan plan =
      for_gpus(gemm_layers({.dp = 2, .tp_axes = {}, .zero = 2, .zero_shards = 2}).plan);
  Target eager = *under("fsdp", plan).target;
  eager.traits.eager_modules = true;
  Plan own = plan;
  own.target = SharedTarget(eager);
  const PassEffect effect = effect_of(LoweringPass::DelayGradients, own, "layer");
  CHECK(effect.before == R"(
layer 2 to 0:
  0: zero -> %19 fp32[256]  # layer's parameters
  1: matmul %3[layer+1], %14 -> %3 fp32[4, 2/0, 16]  # layer.z
  2: matmul %3[layer+1], %2 -> +%19 fp32[16, 16] partial(0)  # layer.z
)");
  CHECK(effect.after == R"(
layer 2 to 0:
  0: matmul %3[layer+1], %14 -> %3 fp32[4, 2/0, 16]  # layer.z
  1: zero -> %19 fp32[256]  # layer's parameters
  2: matmul %3[layer+1], %2 -> +%19 fp32[16, 16] partial(0)  # layer.z
)");
}

TEST_CASE("prefetching gathers the next layer's weights beside this layer's work") {
  const Plan plan =
      for_gpus(gemm_layers({.dp = 2, .tp_axes = {}, .zero = 3, .zero_shards = 2}).plan);
  const PassEffect effect = effect_of(LoweringPass::Prefetch, plan, "layer");
  CHECK(effect.before == R"(
layer 0 to 2:
  0: all_gather %15 -> %20, 1024 B over 2 ranks 1 apart  # layer's parameters
  1: matmul %2, %20 -> %2[layer+1] fp32[4, 2/0, 16]  # layer.z
)");
  CHECK(effect.after == R"(
layer 0:
  0: all_gather %15 -> %20, 1024 B over 2 ranks 1 apart  # layer's parameters
layer 0:
  0: all_gather %15[layer+1] -> %20[layer+1], 1024 B over 2 ranks 1 apart, on stream 2  # layer's parameters
  1: matmul %2, %20 -> %2[layer+1] fp32[4, 2/0, 16]  # layer.z
layer 1:
  0: all_gather %15[layer+1] -> %20[layer+1], 1024 B over 2 ranks 1 apart, on stream 2  # layer's parameters
  1: matmul %2, %20 -> %2[layer+1] fp32[4, 2/0, 16]  # layer.z
layer 2:
  0: matmul %2, %20 -> %2[layer+1] fp32[4, 2/0, 16]  # layer.z
)");
}

TEST_CASE("traffic overlaps as well across kinds of layer as within one kind") {
  const auto step_s = [](const std::string& layers, const Layout& layout) {
    const std::string block = R"({"parameters": {"w": {"dims": ["hidden", "hidden"]}},
      "ops": [{"name": "z", "op": "linear", "inputs": ["input", "w"]}]})";
    const Graph graph = graph_from(
        R"({"dims": {"in": 8, "hidden": 4096}, "inputs": {"x": {"dims": ["seq", "batch", "in"]}},
      "blocks": {"stem": {"parameters": {"w": {"dims": ["hidden", "in"]}}, "ops": [{"name": "y", "op": "linear", "inputs": ["x", "w"]}]},
                 "head": {"ops": [{"name": "loss", "op": "mean_square", "inputs": ["input"]}]}, "one": )" +
        block + (layers.find("other") == std::string::npos ? "" : R"(, "other": )" + block) +
        R"(}, "layers": [{"block": "stem"}, )" + layers + R"(, {"block": "head"}]})");
    const Plan plan = for_gpus(HandPlan(graph, layout, layout.dp, 4096).plan);
    return predict(lower(plan), plan.platform()).step_time_s;
  };
  for (const int zero : {0, 2, 3}) {
    INFO("ZeRO ", zero);
    const Layout layout{.dp = 2, .tp_axes = {}, .zero = zero, .zero_shards = zero > 0 ? 2 : 1};
    CHECK(step_s(R"({"block": "one"}, {"block": "other", "repeat": 3}, {"block": "one"},
                    {"block": "other"})",
                 layout) == about(step_s(R"({"block": "one", "repeat": 6})", layout)));
  }
}

TEST_CASE("a framework waits for its host before the step, the forward and the backward task") {
  const Plan plan = for_gpus(gemm_layers({.tp_axes = {}}).plan);
  const Words lines =
      split(effect_of(LoweringPass::HostStalls, under("megatron", plan), "").after, '\n');
  Words stalled_tasks;
  for (std::size_t line = 2; line < lines.size(); ++line) {
    if (lines[line] == "    0: stall  # the host") stalled_tasks.push_back(lines[line - 2]);
  }
  CHECK(stalled_tasks ==
        Words{"task 0, forward of chunk 0:", "task 1, backward of chunk 0:", "task 2, prepare:"});
  CHECK(effect_of(LoweringPass::HostStalls, plan, "").after.empty());
}

TEST_CASE("a serving engine's own memory becomes buffers") {
  CHECK(new_lines(effect_of(LoweringPass::EngineMemory, engine_plan(), "")) == R"(
%64: 8192 B of weights, persistent  # the rotary table
%65: 8764928 B of workspace, persistent  # the graphs and the sampler's logits
)");
}

TEST_CASE("collectives get a stream, and only their readers wait for them") {
  CHECK(new_lines(effect_of(LoweringPass::AssignStreams, column_layers(), "")) == R"(
1: all_gather %17 -> %18, 256 B over 2 ranks 1 apart, on stream 1, after 0  # layer.z
2: unpack %18 -> %2[layer+1] fp32[4, 1, 16], after 1  # layer.z
1: reduce_scatter %20 -> %19, 256 B over 2 ranks 1 apart, on stream 1, after 0  # layer.z
2: matmul %19, %13 -> %3 fp32[4, 1, 16] partial(0), after 1  # layer.z
0: all_reduce %3 -> %11, 256 B over 2 ranks 1 apart, on stream 1  # stem.y
1: matmul %11, %10 -> +%7 fp32[16, 8], after 0  # stem.y
0: all_reduce %1 -> %1, 4 B over 2 ranks 1 apart, on stream 1  # gradient norm
)");
}

TEST_CASE("buffers that outlive a task get a slot, and the others reuse scratch memory") {
  const std::string placed =
      new_lines(effect_of(LoweringPass::PlaceBuffers, gemm_layers({.tp_axes = {}}).plan, ""));
  CHECK(placed == R"(
%0: 256 B of workspace, persistent at 0  # loss
%1: 256 B of workspace, persistent at 256  # gradient norm
%2: 3 x 256 B of activations, slot 0 at 0 256 512  # layer.input
%3: 3 x 256 B of workspace, scratch at 256 0 256  # layer.input
%4: 256 B of activations, slot 0 at 768  # head.input
%5: 256 B of workspace, scratch at 0  # head.input
%6: 512 B of weights, persistent at 512  # stem.w
%7: 512 B of gradients, persistent at 1024  # stem.w
%8: 512 B of optimizer, persistent at 1536  # stem.w
%9: 512 B of optimizer, persistent at 2048  # stem.w
%10: 256 B of activations, persistent at 2560  # x
%12: 3 x 1024 B of weights, persistent at 2816 3840 4864  # layer.w
%13: 3 x 1024 B of gradients, persistent at 5888 6912 7936  # layer.w
%14: 3 x 1024 B of optimizer, persistent at 8960 9984 11008  # layer.w
%15: 3 x 1024 B of optimizer, persistent at 12032 13056 14080  # layer.w
)");
}

}  // namespace
}  // namespace tp_plan::testing
