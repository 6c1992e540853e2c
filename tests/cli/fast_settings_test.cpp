#include <algorithm>
#include <cmath>
#include <vector>

#include "support/advice.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

Json tightly_planned(const std::string& flags) {
  return json_of(typed("plan " + flags + " --headroom 0"));
}
double first_stage_bytes(const Json& plan, const char* kind) {
  return plan["prediction"]["stages"][0]["bytes_by_kind"][kind];
}

void check_no_plan(const std::string& flags, const Words& parts) {
  const Reply reply = command(typed("plan " + flags));
  CHECK(reply.status == 2);
  check_holds(reply.err, parts);
}

constexpr const char* kExperts =
    "qwen3-30b-a3b --target megatron --global-batch 256 --tp 1 --pp 1 --cp 1 --ep 32 --expert-tp 1 "
    "--micro-batch 1 --zero 1 --recompute none --cluster ";
constexpr const char* kDense =
    "llama-3-8b --target megatron --cluster h200:8 --global-batch 64 --pp 1 --cp 1 --micro-batch 1 "
    "--zero 1 --recompute none ";

TEST_CASE("a target's default settings are the fastest that the GPUs allow") {
  const auto dispatcher = [](const std::string& cluster) {
    return tightly_planned(kExperts + cluster)["settings"]["moe_dispatcher"];
  };
  CHECK(dispatcher("h200:32") == "deepep");
  CHECK(dispatcher("gb200:32") == "hybridep");
  CHECK(dispatcher("a100:32") == "all-to-all");
  const std::string job = std::string(kExperts) + "h200:32";
  const double usual_s = step_s(tightly_planned(job));
  for (const char* pin : {"moe_dispatcher=all-to-all", "moe_dispatcher=all-gather",
                          "fused_permutation=off", "fused_cross_entropy=off", "cuda_graphs=off"}) {
    CAPTURE(pin);
    CHECK(step_s(tightly_planned(job + " --set " + pin)) > usual_s);
  }
  check_holds(command(typed("plan " + job)).out, {"Settings in effect", "moe_dispatcher=deepep"});
}

TEST_CASE("a pinned setting that the GPUs or the dtype rule out is refused") {
  check_no_plan(std::string(kExperts) + "a100:32 --set moe_dispatcher=deepep", {"Hopper", "A100"});
  check_no_plan(std::string(kDense) + "--set fp8_recipe=delayed", {"--dtype fp8"});
  check_no_plan(std::string(kDense) + "--set tp_overlap=on --tp-overlap off", {"contradicts"});
  check_no_plan("qwen2.5-7b --cluster h100:8 --target torchtitan --set cuda_graphs=on",
                {"torchtitan (transformers)"});
  check_no_plan(std::string(kDense) + "--set recompute_experts=on", {"experts"});
}

TEST_CASE("DeepEP sends a token once to each node that has any of its experts") {
  const auto exposed_s = [](const char* dispatcher) {
    const Json plan =
        tightly_planned(std::string(kExperts) +
                        "h200:32 --set expert_overlap=off --set moe_dispatcher=" + dispatcher);
    return plan["prediction"]["exposed_communication_s"].get<double>();
  };
  // Eight choices among four nodes reach 3.6 of them. The rest of the time is not the exchange's.
  const double share = 4 * (1 - std::pow(0.75, 8)) / 8;
  CHECK(exposed_s("deepep") / exposed_s("all-to-all") == about(share, 0.15));
}

TEST_CASE("tp's collectives overlap by default, unless either flag says otherwise") {
  const std::string job = std::string(kDense) + "--tp 4 --sequence-parallel on";
  const Json usual = tightly_planned(job);
  CHECK(usual["settings"]["tp_overlap"] == true);
  const Json off = tightly_planned(job + " --tp-overlap off");
  CHECK(off["settings"]["tp_overlap"] == false);
  CHECK(step_s(off) > step_s(usual));
  CHECK(step_s(tightly_planned(job + " --set tp_overlap=off")) == step_s(off));
}

TEST_CASE("a plan's settings do not follow it to a target or a dtype that lacks them") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  tightly_planned("llama-3-8b --target megatron --cluster h100:8 -o " + plan);
  CHECK(tightly_planned(plan + " --target fsdp")["prediction"]["fits"] == true);
  tightly_planned(plan + " --dtype fp8 --set fp8_recipe=delayed -o " + scratch.path("fp8.json"));
  CHECK_FALSE(tightly_planned(scratch.path("fp8.json") + " --dtype bf16")["settings"].contains(
      "fp8_recipe"));
}

TEST_CASE("CUDA graphs spare small layers the host, but cannot hold recomputed ones") {
  const std::string job = "gpt2 --target megatron --cluster h100:1 --micro-batch 1 --recompute ";
  CHECK(step_s(tightly_planned(job + "none")) <
        0.6 * step_s(tightly_planned(job + "none --set cuda_graphs=off")));
  CHECK(tightly_planned(job + "full")["settings"]["cuda_graphs"] == false);
}

TEST_CASE("fp8 keeps two more bytes of each matrix without fp8 weights, and fewer activations") {
  const std::string job = std::string(kDense) + "--tp 1 --seq-len 2048 --dtype ";
  const Json half = tightly_planned(job + "bf16");
  const Json fp8 = tightly_planned(job + "fp8");
  constexpr double kMatrices = 32 * ((2.5 * 4096 * 4096) + (3.0 * 4096 * 14336));
  CHECK(first_stage_bytes(fp8, "weights") == first_stage_bytes(half, "weights"));
  CHECK(first_stage_bytes(tightly_planned(job + "fp8 --set fp8_weights=off"), "weights") -
            first_stage_bytes(fp8, "weights") ==
        about(2 * kMatrices, 0.001));
  // The outputs of a layer's two norms and of its activation function take one byte in place of
  // two.
  CHECK(first_stage_bytes(half, "activations") - first_stage_bytes(fp8, "activations") ==
        about(32.0 * 2048 * ((2 * 4096) + 14336), 0.04));
  CHECK(step_s(tightly_planned(job + "fp8 --set fp8_recipe=delayed")) < step_s(fp8));
}

TEST_CASE("--zero-group shards the state within groups of that size") {
  for (const char* target : {"native", "megatron", "torchtitan"}) {
    CAPTURE(target);
    const std::string job = std::string("llama-3-8b --cluster h200:32 --tp 1 --pp 1 --cp 1 ") +
                            "--micro-batch 1 --target " + target + " --zero-group ";
    const Json small = tightly_planned(job + "4");
    CHECK(small["layout"]["zero_shards"] == 4);
    const std::string larger = "16 --zero " + small["layout"]["zero"].dump();
    CHECK(first_stage_bytes(small, "optimizer") >
          3.5 * first_stage_bytes(tightly_planned(job + larger), "optimizer"));
  }
  check_no_plan("llama-3-8b --cluster h100:16 --dp 16 --zero-group 3",
                {"--zero-group 3", "divide"});
  check_no_plan("llama-3-8b --cluster h100:16 --zero 0 --zero-group 8", {"contradicts"});
  for (const std::string target : {"nanotron", "transformers"})
    check_no_plan("llama-3-8b --cluster h100:16 --zero-group 8 --target " + target,
                  {"over all replicas"});
}

TEST_CASE("Megatron recomputes only as many of each chunk's layers as memory demands") {
  const std::string job =
      "llama-3-8b --target megatron --cluster h100:8 --tp 1 --pp 1 --cp 1 --zero 1 --micro-batch 1 "
      "--seq-len 16384";
  const Json some = tightly_planned(job);
  const int recomputed = some["layout"]["chunks"][0]["full"];
  CHECK(recomputed > 0);
  CHECK(recomputed < 32);
  CHECK(step_s(some) < step_s(tightly_planned(job + " --recompute full")));
}

TEST_CASE("in long sequences, Megatron recomputes the experts and not attention") {
  const Scratch scratch;
  const std::string job =
      "qwen3-235b-a22b --target megatron --cluster h100:256 --seq-len 32768 --global-batch 256 "
      "--tp 4 --pp 8 --cp 2 --ep 8";
  const std::string plan = scratch.path("plan.json");
  const Json best = tightly_planned(job + " -o " + plan);
  CHECK(best["settings"]["recompute_experts"] == true);
  CHECK(best["settings"]["cuda_graphs"] == false);
  CHECK(step_s(best) < step_s(tightly_planned(job + " --set recompute_experts=off")));
  CHECK(json_of({"simulate", plan})["prediction"] == best["prediction"]);
  check_holds(command({"export", plan}).out, {"--recompute-modules layernorm moe"});
  check_no_plan(job + " --set recompute_experts=on --set cuda_graphs=on", {"cannot combine"});
}

TEST_CASE("generic is neither the fastest nor the slowest trainer") {
  for (const char* job : {"llama-3-8b --cluster a100:16 --tp 4 --pp 1 --sequence-parallel on",
                          "llama-3-8b --cluster h200:16 --tp 2 --pp 1 --sequence-parallel on"}) {
    std::vector<double> known;
    const auto seconds = [&](const std::string& target) {
      return step_s(
          tightly_planned(job + (" --cp 1 --micro-batch 1 --recompute none --schedule 1f1b "
                                 "--zero 0 --target " +
                                 target)));
    };
    for (const char* target : {"megatron", "nanotron", "torchtitan@2025"})
      known.push_back(seconds(target));
    CHECK(seconds("generic") > 1.05 * std::ranges::min(known));
    CHECK(seconds("generic") < std::ranges::max(known));
  }
}

TEST_CASE("the range is wider for experts, for an unknown trainer, and for a busy network") {
  const auto width = [](const std::string& flags) {
    const Json prediction = tightly_planned(flags)["prediction"];
    return prediction["time_range_s"][1].get<double>() / prediction["step_time_s"].get<double>();
  };
  const std::string dense = "llama-3-8b --tp 1 --pp 1 --cp 1 --zero 3 --micro-batch 1 --cluster ";
  const double usual = width(dense + "h200:8 --target megatron");
  CHECK(width("qwen3-30b-a3b --cluster h200:8 --target megatron") > usual);
  CHECK(width(dense + "h200:8 --target generic") > usual);
  CHECK(width(dense + "h200:64 --target megatron --seq-len 512") > usual + 0.02);
}

}  // namespace
}  // namespace tp_plan::testing
