#include <fmt/format.h>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

using Refusals = std::vector<std::pair<std::string, std::string>>;

/// Each job, with the further flags, must be refused before any search.
void check_refusals(const std::string& flags, const Refusals& refusals) {
  for (const auto& [job, reason] : refusals) {
    CAPTURE(job);
    const Json refusal = json_of(split(fmt::format("plan {} {}", job, flags), ' '), 2);
    check_holds(refusal["error"], {reason});
  }
}

/// The launch of a job, with its arguments as one text between spaces.
Json launch_of(const std::string& job) {
  const Scratch scratch;
  json_of(split("plan " + job, ' ') + Words{"-o", scratch.path("plan.json")});
  Json launch = json_of({"export", scratch.path("plan.json")});
  if (launch.contains("arguments"))
    launch["arguments"] = " " + join(launch["arguments"].get<Words>(), " ") + " ";
  return launch;
}

std::string default_config(const Scratch& scratch, const std::string& type) {
  std::string path = scratch.path(type + ".json");
  write_atomically(path, Json{{"model_type", type}}.dump());
  return path;
}

TEST_CASE("Megatron refuses the families that its flags cannot describe") {
  const Scratch scratch;
  check_refusals("--cluster h200:256 --target megatron",
                 {{"olmo-3-7b", "norms over all heads"},
                  {"minimax-m2.7", "norms over all heads"},
                  {"minimax-m3", "blocks of keys"},
                  {"gemma-4-31b", "other heads in local layers"},
                  {"mimo-v2-flash", "other heads in local layers"},
                  {"mistral-small-4", "a temperature"},
                  {"kimi-k2", "a beta_fast of 1"},
                  {"deepseek-v4-flash --mtp 1", "without --mtp"},
                  {"deepseek-v3.2 --dtype fp16", "--dtype bf16"},
                  {default_config(scratch, "kimi_linear"), "KDA"},
                  {default_config(scratch, "granite"), "a scale of its own"},
                  {default_config(scratch, "muse_glimmer_text"), "norms without weights"}});
  check_refusals("--cluster a100:512 --target megatron", {{"glm-5.2", "for Hopper"}});
}

TEST_CASE("torchtitan and DeepSpeed refuse the families that they lack") {
  check_refusals("--cluster h200:256 --target torchtitan",
                 {{"qwen3-next-80b-a3b", "none of its own sizes"},
                  {"nemotron-3-nano", "none of its own sizes"},
                  {"glm-5.2", "none of its own sizes"},
                  {"olmo-3-7b", "none of its own sizes"},
                  {"gemma-4-31b", "none of its own sizes"},
                  {"qwen3.5-27b --mtp 1", "without --mtp"},
                  {"deepseek-v4-flash --seq-len 8192", "--seq-len 4096"}});
  check_refusals("--cluster h200:256 --target deepspeed",
                 {{"glm-5.2", "masking the scores"},
                  {"glm-4.7 --mtp 1", "leaves out"},
                  {"mimo-v2-flash", "no fused attention"}});
}

TEST_CASE("vLLM refuses sparse attention and adapters where it has no kernels for them") {
  check_refusals("--task infer --target vllm",
                 {{"glm-5.2 --cluster a100:32", "Hopper or later"},
                  {"glm-5.2 --cluster rtx-pro-6000:32", "--kv-dtype fp8"},
                  {"qwen3.5-27b --cluster h200:2 --dtype fp32", "have no fp32"},
                  {"qwen3-30b-a3b --cluster b200:1 --dtype fp16", "--dtype bf16"},
                  {"minimax-m3 --cluster h200:8 --lora-rank 8", "takes no adapters"}});
}

TEST_CASE("a layout keeps to its target's rules for the family") {
  check_refusals(
      "--cluster h200:256",
      {{"deepseek-v4-flash --target megatron --tp 2", "no tp for a model with compressed"},
       {"deepseek-v4-flash --target megatron --cp 2", "no cp for a model with compressed"},
       {"deepseek-v4-flash --target torchtitan --pp 2", "no pp for a model with compressed"},
       {"glm-5.2 --target megatron --pp 32", "allows at most 23 stages"},
       {"kimi-k2 --target torchtitan --cp 2", "its cp does not know kimi_k2"},
       {"qwen3.5-27b --target megatron --tp 8 --cp 4", "tp × cp = 32 does not divide the 16 key"},
       {"qwen3.5-27b --target deepspeed --cp 2", "no cp for a model with"},
       {"olmo-3-7b --target deepspeed --tp 2", "its tp does not know olmo3"}});
  check_refusals("--cluster h200:16 --task infer --target vllm",
                 {{"nemotron-3-super --tp 16", "the 8 groups of Mamba's heads"},
                  {"deepseek-v4-flash --tp 16", "the 8 groups of heads"},
                  {"gemma-4-e4b --pp 2", "share keys and values"}});
}

TEST_CASE("Megatron's stages start where no earlier choice of keys is needed") {
  // An even split would be 20, 20, 19 and 19. Layers 2, 6, 10 and so on have an indexer.
  const Json launch = launch_of(
      "glm-5.2 --cluster b200:256 --target megatron --tp 1 --cp 1 --pp 4 --ep 64 --schedule 1f1b "
      "--recompute full");
  check_holds(launch["arguments"],
              {" Et*18|t*20|t*20|t*20L ", " --no-rope-fusion ",
               " --dsa-indexer-skip-topk-offset 3 --dsa-indexer-topk-freq 4 "});
}

TEST_CASE("a model with layers of one branch goes to Megatron's hybrid script") {
  const Json launch = launch_of(
      "nemotron-3-nano --cluster h200:16 --target megatron --tp 1 --cp 1 --pp 2 --ep 8 "
      "--schedule 1f1b");
  check_holds(launch["text"], {"pretrain_hybrid.py", "mamba-ssm"});
  check_holds(launch["arguments"], {" MEMEM*EMEMEM*EMEMEM*EMEMEM|*EMEMEM*EMEMEMEM*EMEMEMEME "});
}

TEST_CASE("vLLM keeps one fp32 state for a sequence, in pages as large as attention's") {
  const std::string job =
      "qwen3.5-27b --cluster h200:1 --task infer --target vllm --batch 1 --input-len 800 "
      "--output-len 100";
  check_holds(launch_of(job)["arguments"],
              {" --mamba-ssm-cache-dtype float32 ", " --no-enable-prefix-caching "});
  // A state needs a page of 832 tokens. 48 layers have one such page, and 16 have two.
  const Json stage = json_of(split("plan " + job, ' '))["prediction"]["stages"][0];
  CHECK(stage["bytes_by_kind"]["kv_cache"] == (48 + (16 * 2)) * 832 * 4096);
}

TEST_CASE("DTensor refuses the newer families") {
  const Scratch scratch;
  json_of({"plan", "olmo-3-7b", "--cluster", "h200:2", "-o", scratch.path("plan.json")});
  check_holds(json_of({"export", scratch.path("plan.json"), "--to", "dtensor"}, 1)["obstacle"],
              {"olmo3"});
}

}  // namespace
}  // namespace tp_plan::testing
