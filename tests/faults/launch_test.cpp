#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/files.hpp"
#include "support/advice.hpp"

namespace tp_plan::testing {
namespace {

const std::string kOneReplica = " --tp 1 --pp 1 --cp 1 --micro-batch 1";

struct Launched {
  Json plan;
  Json launch;

  explicit Launched(const std::string& flags) {
    const Scratch scratch;
    plan = planned(flags + " -o " + scratch.path("plan.json"));
    launch = json_of({"export", scratch.path("plan.json")});
  }

  [[nodiscard]] std::string flags() const {
    return " " + join(launch["arguments"].get<Words>(), " ") + " ";
  }
  [[nodiscard]] double value_of(const std::string& flag) const {
    const Words words = launch["arguments"];
    const auto found = std::ranges::find(words, flag);
    REQUIRE_MESSAGE(found != words.end(), flag);
    return std::stod(found[1]);
  }
};

double first_stage_gib(const Json& answer, const char* key = "allocated_bytes") {
  return answer["prediction"]["stages"][0][key].get<double>() / kGibibyte;
}

double activations_gib(const Json& answer) {
  return answer["prediction"]["stages"][0]["bytes_by_kind"]["activations"].get<double>() /
         kGibibyte;
}

void check_unlaunchable(const std::string& flags, const Words& parts) {
  const Reply reply = command(split("plan " + flags, ' '));
  CAPTURE(flags);
  CHECK(reply.status == 2);
  check_holds(reply.err, parts);
}

/// A preset's config with further keys.
std::string variant_of(const Scratch& scratch, const std::string& preset, const Json& keys) {
  json_of({"inspect", preset, "-o", scratch.path("graph.json")});
  Json config = Json::parse(read_text(scratch.path("graph.json")))["config"];
  config.update(keys);
  return scratch.file("config.json", config.dump());
}

std::string quantised(const Scratch& scratch, const std::string& preset, const char* method) {
  return variant_of(
      scratch, preset,
      {{"quantization_config", {{"quant_method", method}, {"load_in_4bit", true}, {"bits", 4}}}});
}

TEST_CASE("Megatron recomputes a norm only where Transformer Engine leaves it unfused") {
  const auto saving = [](const std::string& job, const char* module) {
    const std::string flags = job + kOneReplica + " --target megatron --zero 1 --recompute ";
    const Launched selective(flags + "selective");
    check_holds(selective.flags(), {std::string(" --recompute-modules ") + module + " "});
    return activations_gib(planned(flags + "none")) - activations_gib(selective.plan);
  };
  CHECK(saving("llama-3-8b --cluster h200:8", "core_attn") < 0.05);
  // One norm of each of the 48 layers: 4,096 tokens of 2,048 features.
  CHECK(saving("qwen3-30b-a3b --cluster h200:16 --ep 8", "layernorm") == about(0.75, 0.05));
}

TEST_CASE("a Megatron script builds no attention mask, and balances its experts") {
  const Launched mixtral("mixtral-8x7b --cluster h200:32 --target megatron --ep 8" + kOneReplica);
  check_holds(mixtral.flags(), {" --no-create-attention-mask-in-dataloader ",
                                " --moe-router-load-balancing-type aux_loss "});
  CHECK(mixtral.value_of("--moe-aux-loss-coeff") > 0);
  check_holds(mixtral.launch["text"], {"balanced experts", "Transformer Engine"});
}

TEST_CASE("DeepSpeed without a pipeline has the memory of transformers") {
  const std::string lora = "llama-3.2-1b --target deepspeed --seq-len 16384 --lora-rank 8";
  CHECK(planned(lora + " --cluster l4:1", 1)["prediction"]["fits"] == false);
  const Json roomy = planned(lora + " --cluster h100:1 --micro-batch 1 --recompute full");
  CHECK(roomy["workload"]["program"] == "transformers");
  CHECK(first_stage_gib(roomy) == about(26.9, 0.02));
  CHECK(activations_gib(planned("llama-3-8b --cluster h200:8 --target deepspeed --zero 2 "
                                "--recompute none" +
                                kOneReplica)) == about(24.5, 0.03));
}

TEST_CASE("each of DeepSpeed's programs has its own rules, which its plan file keeps") {
  const Launched experts(
      "qwen3-30b-a3b --cluster h100:16 --target deepspeed --zero 3 --ep 1 --cp 1");
  CHECK(experts.launch["config"]["zero_optimization"]["stage"] == 3);
  check_unlaunchable("qwen3-30b-a3b --cluster h100:16 --target deepspeed --pp 2",
                     {"no pp", "megatron-deepspeed", "experts"});
  check_unlaunchable("llama-3-8b --cluster h100:6 --target deepspeed --pp 3", {"pp = 3"});

  const Scratch scratch;
  for (const auto& [pins, program] :
       {std::pair{" --pp 2", "megatron-deepspeed"}, std::pair{" --pp 1 --tp 1", "transformers"}}) {
    const std::string path = scratch.path("plan.json");
    const Json answer = planned("llama-2-7b --cluster h200:4 --target deepspeed -o " + path + pins);
    Json file = Json::parse(read_text(path));
    CHECK(file["workload"]["program"] == program);
    // Earlier releases did not name it.
    file["workload"].erase("program");
    CHECK(json_of({"simulate", scratch.file("older.json", file.dump())})["prediction"]["stages"] ==
          answer["prediction"]["stages"]);
  }
}

TEST_CASE("Megatron-DeepSpeed gets its own name for the rotary base") {
  const Launched llama("llama-3-8b --cluster h100:8 --target deepspeed --pp 2 --tp 2");
  CHECK(llama.value_of("--rotary-position-embeddings-theta") == 500000);
  CHECK(llama.flags().find("--rope-theta") == std::string::npos);
}

TEST_CASE("torchtitan is priced as the generation that is exported") {
  const Launched qwen(
      "qwen3-30b-a3b --cluster b200:8 --target torchtitan --seq-len 8192 --global-batch 64 "
      "--micro-batch 8 --zero 3 --recompute selective --tp 1 --pp 1 --cp 1 --ep 1");
  CHECK(first_stage_gib(qwen.plan, "reserved_bytes") == about(141.8, 0.1));
  check_holds(qwen.launch["text"], {"num_chunks=8", "*routed_experts.*"});

  const std::string job = "llama-3-8b --cluster h200:8 --zero 3 --recompute none" + kOneReplica;
  const Json today = planned(job + " --target torchtitan");
  const Json earlier = planned(job + " --target torchtitan@2025");
  CHECK(today["prediction"]["step_time_s"] < earlier["prediction"]["step_time_s"]);
  CHECK(first_stage_gib(today) < first_stage_gib(earlier));
}

TEST_CASE("torchtitan's ZeRO 2 gathers once a step, and pays with whole gradients") {
  const std::string job = "llama-3.2-1b --target torchtitan --zero 2" + kOneReplica;
  const Launched hopper(job + " --cluster h100:8 --global-batch 64");
  check_holds(hopper.launch["text"],
              {"fsdp_defer_gradient_reduction=True", "flash_attn_interface"});
  CHECK(hopper.plan["prediction"]["stages"][0]["bytes_by_kind"]["gradients"] >= 4 * 1.23e9);
  const Launched ampere(job + " --cluster a100:8 --global-batch 8");
  CHECK(ampere.launch["installs"].size() == 1);
  CHECK(ampere.launch["text"].get<std::string>().find("defer") == std::string::npos);
}

TEST_CASE("quantised weights are launched as they are priced, or refused") {
  const Scratch scratch;
  const std::string job = " --cluster h100:2 --lora-rank 16 --target ";
  for (const char* method : {"bitsandbytes", "awq"})
    check_unlaunchable(quantised(scratch, "llama-3-8b", method) + job + "torchtitan", {method});
  const std::string model = quantised(scratch, "llama-3-8b", "bitsandbytes");
  check_holds(Launched(model + job + "deepspeed").launch["installs"].dump(), {"bitsandbytes"});
  check_unlaunchable(model + job + "deepspeed --zero 3", {"at most ZeRO 2"});
}

TEST_CASE("vLLM's replicas lie outside its pipelines, so their experts meet across nodes") {
  const Json answer =
      planned("deepseek-v3 --cluster h200:16 --batch 256 --dp 8 --pp 2 --ep 8" + kServe);
  CHECK(answer["layout"]["pipelines_inside"] == true);
  CHECK(answer["prediction"]["total_s"].get<double>() == about(15.8, 0.03));
  CHECK(planned("llama-3-8b --cluster h100:4 --batch 8 --dp 2 --pp 2" +
                kServe)["layout"]["pipelines_inside"] == true);
}

TEST_CASE("a request that is longer than the model's positions is refused") {
  check_unlaunchable("qwen3-32b --cluster h100:2 --input-len 60000" + kServe,
                     {"40960 positions", "rope_scaling"});
  check_unlaunchable("llama-3-8b --cluster h100:1 --input-len 8000 --output-len 193" + kServe,
                     {"8192 positions"});
  const Scratch scratch;
  const Launched scaled(
      variant_of(scratch, "llama-3-8b", {{"rope_scaling", {{"type", "linear"}, {"factor", 4}}}}) +
      " --cluster h100:1 --input-len 20000" + kServe);
  CHECK(scaled.value_of("--max-model-len") == 32768);
  CHECK(scaled.launch["environment"].empty());
}

TEST_CASE("vLLM's rules cover the quantisation, the type, the family and the GPU") {
  const Scratch scratch;
  const std::string nf4 =
      quantised(scratch, "llama-3-70b", "bitsandbytes") + " --cluster rtx-4090:4";
  const Launched staged(nf4 + kServe);
  CHECK(staged.plan["layout"]["tp"] == 1);
  check_holds(staged.launch["text"], {"vllm-bnb-plugin"});
  check_unlaunchable(nf4 + " --tp 2" + kServe, {"bitsandbytes"});
  check_unlaunchable("gemma-3-27b --cluster v100:4" + kServe, {"overflows in fp16"});
  check_unlaunchable("gemma-2-9b --cluster h100:1 --dtype fp16" + kServe, {"overflows in fp16"});
  check_unlaunchable(quantised(scratch, "llama-3-8b", "awq") + " --cluster v100:1" + kServe,
                     {"awq", "later GPU"});
  check_unlaunchable("llama-3-8b --cluster v100:1 --kv-dtype fp8" + kServe, {"KV cache in fp8"});
  check_unlaunchable("llama-3-8b --cluster h100:12 --tp 4 --pp 3" + kServe, {"whole nodes"});
}

TEST_CASE("a vLLM server admits what fits, and has the memory that its plan needs") {
  const Launched roomy("qwen3-32b --cluster h100:2 --tp 2 --batch 4" + kServe);
  CHECK(roomy.value_of("--max-num-seqs") > 200);
  CHECK(roomy.value_of("--max-model-len") == 40960);

  const int most = static_cast<int>(roomy.value_of("--max-num-seqs"));
  const Launched full(
      fmt::format("qwen3-32b --cluster h100:2 --tp 2 --headroom 0 --batch {}{}", most, kServe));
  CHECK(full.value_of("--gpu-memory-utilization") > 0.98);
  CHECK(full.value_of("--gpu-memory-utilization") * first_stage_gib(full.plan, "capacity_bytes") >=
        first_stage_gib(full.plan, "reserved_bytes"));
}

TEST_CASE("a vLLM server admits no more sequences than keep the limit on TPOT") {
  const std::string job = "qwen3-32b --cluster h100:2 --tp 2";
  const auto token_s = [&](int batch) {
    const Json answer = planned(fmt::format("{} --batch {}{}", job, batch, kServe));
    return answer["prediction"]["token_s"].get<double>();
  };
  for (const char* batch : {"", " --batch 2"}) {
    const Launched limited(fmt::format("{}{} --max-token-time 20ms{}", job, batch, kServe));
    const int admitted = static_cast<int>(limited.value_of("--max-num-seqs"));
    CHECK(token_s(admitted) <= 0.02);
    CHECK(token_s(admitted + 1) > 0.02);
  }
}

TEST_CASE("independent replicas are joined only within a node") {
  const Launched spread("qwen3-32b --cluster h100:32 --tp 2 --dp 16 --batch 64" + kServe);
  CHECK(spread.value_of("--data-parallel-size") == 4);
  CHECK(spread.flags().find("--nnodes") == std::string::npos);
  check_holds(spread.launch["text"], {"one of 4 servers"});
}

TEST_CASE("vLLM's cache on PCIe cards holds what users' caches held") {
  const Scratch scratch;
  const std::string qwen = variant_of(scratch, "qwen2.5-7b",
                                      {{"hidden_size", 5120},
                                       {"intermediate_size", 13824},
                                       {"num_hidden_layers", 48},
                                       {"num_attention_heads", 40},
                                       {"num_key_value_heads", 8},
                                       {"max_position_embeddings", 131072}});
  const std::string cards = " --cluster rtx-4090:2 --tp 2 --headroom 0" + kServe;
  CHECK(planned(qwen + cards + " --input-len 81280")["prediction"]["fits"] == true);
  CHECK(planned(qwen + cards + " --input-len 100000", 1)["prediction"]["fits"] == false);
  const std::string awq = quantised(scratch, "llama-3-70b", "awq") + cards +
                          " --kv-dtype fp8 --input-len 1744 --batch ";
  CHECK(planned(awq + "19")["prediction"]["fits"] == true);
  CHECK(planned(awq + "28", 1)["prediction"]["fits"] == false);
}

TEST_CASE("no name can become a recipe's encoding line") {
  const Scratch scratch;
  for (const char* name : {"decoding: pool B", "coding=latin-1"}) {
    const std::string cluster = scratch.file(
        "cluster.json", Json{{"preset", "h100"}, {"devices", 1}, {"name", name}}.dump());
    const std::string recipe =
        Launched("llama-3.2-1b --target torchtitan --cluster " + cluster).launch["text"];
    CHECK(recipe.starts_with("# coding: utf-8\n"));
    check_holds(recipe, {name});
  }
}

TEST_CASE("a launch on several nodes comes with a batch script, and is in the report") {
  const Scratch scratch;
  const std::string plan = scratch.path("plan.json");
  planned("gpt2 --cluster h100:16 --target megatron --dp 16 -o " + plan);
  const Json launch = json_of({"export", plan});
  check_holds(launch["slurm"], {"#SBATCH --nodes=2\n", "#SBATCH --gpus-per-node=8\n", "MASTER_ADDR",
                                "  bash launch.sh\n", "srun --ntasks=2 "});
  CHECK(Launched("gpt2 --cluster h100:2 --target megatron").launch["slurm"].is_null());
  json_of({"report", plan, "-o", scratch.path("page.html")});
  check_holds(read_text(scratch.path("page.html")),
              {launch["text"].dump(), "#SBATCH --nodes=2", "Transformer Engine"});
}

TEST_CASE("a vLLM server leaves a stated headroom free") {
  const Launched kept("llama-3-8b --cluster h100:1 --headroom 20GiB" + kServe);
  const double capacity = kept.plan["prediction"]["capacity_bytes"];
  CHECK(capacity * (1 - kept.value_of("--gpu-memory-utilization")) >= 20 * kGibibyte);
}

TEST_CASE("a prompt that is too long is cut so that the usual output still fits") {
  check_unlaunchable("llama-3-8b --cluster h100:1 --input-len 8192" + kServe,
                     {"--input-len 7936 --output-len 256"});
}

TEST_CASE("every launch takes the GPUs in the order of the cluster's links") {
  const Scratch scratch;
  const std::string cluster = scratch.file(
      "cluster.json", R"({"preset": "h100", "devices": 4, "device_order": [0, 2, 1, 3]})");
  const std::string job = "llama-3-8b --cluster " + cluster + " --target ";
  for (const char* target : {"megatron", "torchtitan", "deepspeed", "vllm --task infer"}) {
    const Json launch = Launched(job + target).launch;
    check_holds(launch["text"].get<std::string>() + launch["command"].get<std::string>(),
                {"CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=0,2,1,3"});
  }
}

TEST_CASE("FSDP keeps no 16-bit copy of experts that only one rank has") {
  const Json answer = planned(
      "qwen3-30b-a3b --cluster b200:8 --global-batch 8 --ep 8 --zero 3 "
      "--recompute none --expert-imbalance 1 --target torchtitan" +
      kOneReplica);
  CHECK(first_stage_gib(answer) == about(72.78, 0.05));  // as counted on fake tensors
}

}  // namespace
}  // namespace tp_plan::testing
