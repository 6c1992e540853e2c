#include <fmt/format.h>

#include <filesystem>

#include "io/files.hpp"
#include "support/command.hpp"

namespace tp_plan::testing {
namespace {

constexpr const char* kSmallJob = "llama-3.2-1b --seq-len 1024 --global-batch 8";

/// Plans the job into the scratch folder, and returns the plan's path.
std::string trainer_plan(const Scratch& scratch, const std::string& job) {
  std::string plan = scratch.path("plan.json");
  json_of(split("plan --target transformers " + job, ' ') + Words{"-o", plan});
  return plan;
}

Json trainer_launch(const std::string& job) {
  const Scratch scratch;
  return json_of({"export", trainer_plan(scratch, job)});
}

Json small_launch(const std::string& flags) {
  return trainer_launch(fmt::format("{} {}", kSmallJob, flags));
}

void check_lacks(const std::string& text, const Words& parts) {
  for (const std::string& part : parts) CHECK_MESSAGE(text.find(part) == std::string::npos, part);
}

TEST_CASE("the launch for transformers is a script with accelerate's config beside it") {
  const Scratch scratch;
  const std::string plan = trainer_plan(
      scratch, fmt::format("{} --cluster h100:2 --dp 2 --set sharding=fsdp --micro-batch 2 "
                           "--recompute full --offload none --chunked-loss on",
                           kSmallJob));
  const std::string script = scratch.path("my run.py");
  const std::string config = scratch.path("my run.accelerate.yaml");
  const Json launch = json_of({"export", plan, "-o", script});
  CHECK(launch["command"] ==
        fmt::format(R"(accelerate launch --config_file '{}' '{}' --data "$DATA")", config, script));
  CHECK(launch["text"] == read_text(script));
  CHECK(launch["further_files"][config] == read_text(config));
  check_holds(read_text(config), {"distributed_type: \"FSDP\"\n", "num_processes: 2\n",
                                  "fsdp_config:\n  fsdp_version: 2\n"});
  check_holds(launch["text"],
              {R"(MODEL: str | None = "meta-llama/Llama-3.2-1B")", "TRAINER = trl.SFTTrainer",
               R"("per_device_train_batch_size": 2,)", R"("gradient_accumulation_steps": 2,)",
               R"("activation_checkpointing": True,)", R"("sync_each_batch": True,)"});
  check_lacks(launch["text"], {"#:", "peft", "bitsandbytes", "Muon", "StockLoss"});

  const Reply printed = command({"export", plan, "-o", "-"});
  CHECK(printed.out.starts_with("# llama-3.2-1b on h100:2"));
  check_holds(printed.err, {"\n  pip install trl~=", "cat > train.accelerate.yaml <<'END'\n",
                            "--config_file train.accelerate.yaml train.py"});
}

TEST_CASE("the script loads and computes in the types that are priced") {
  const std::string ddp = "--cluster h100:1 --set sharding=ddp ";
  const Json mixed = small_launch(ddp + "--chunked-loss off");
  check_holds(mixed["text"], {"\nDTYPE = torch.float32", R"("bf16": True)", "StockLossTrainer"});
  CHECK(mixed["config"]["distributed_type"] == "NO");
  check_holds(small_launch(ddp + "--set master_weights=false")["text"],
              {"\nDTYPE = torch.bfloat16", R"("bf16": False)"});
  check_holds(small_launch(ddp + "--lora-rank 8 --lora-alpha 16 --lora-on q,down")["text"],
              {"\nDTYPE = torch.bfloat16", "ADAPTER_DTYPE = torch.float32", R"("lora_alpha": 16.0)",
               "[\n        \"self_attn.q_proj\",\n        \"mlp.down_proj\",\n    ]"});
  check_holds(small_launch("--cluster v100:1 --set sharding=ddp")["text"], {R"("fp16": True)"});
}

TEST_CASE("the training arguments follow the workload") {
  const std::string ddp = "--cluster h100:1 --set sharding=ddp ";
  CHECK(
      small_launch(
          ddp + "--optimizer adam8bit --set paged_optimizer=true")["training_arguments"]["optim"] ==
      "paged_adamw_8bit");
  CHECK(small_launch(ddp +
                     "--offload-activations on")["training_arguments"]
                                                ["activation_checkpointing_kwargs"]["offload"] ==
        true);
  const Json packed = small_launch(ddp + "--mean-len 200 --packing on");
  CHECK(packed["training_arguments"]["packing_strategy"] == "bfd");
  check_holds(packed["text"], {R"(ATTENTION = "flash_attention_2")", " flash-attn\n"});
  CHECK(small_launch(ddp + "--mean-len 200 --packing off")["training_arguments"]["packing"] ==
        false);
  const Json pairs = small_launch(ddp + "--reference-model --micro-batch 4");
  CHECK(pairs["training_arguments"]["per_device_train_batch_size"] == 2);
  check_holds(pairs["text"], {"trl.DPOTrainer", "REFERENCE_DTYPE = torch.bfloat16"});
  check_lacks(small_launch(ddp + "--reference-model --lora-rank 8")["text"], {"ref_model"});
}

TEST_CASE("one GPU offloads under DeepSpeed's ZeRO") {
  for (const auto& [offload, stage] : {std::pair{"optimizer", 2}, std::pair{"all", 3}}) {
    const Json launch = small_launch(
        fmt::format("--cluster h100:1 --set sharding=deepspeed --offload {}", offload));
    const Json& zero = launch["training_arguments"]["deepspeed"]["zero_optimization"];
    CHECK(zero["stage"] == stage);
    CHECK(zero["offload_optimizer"]["device"] == "cpu");
    CHECK(zero.contains("offload_param") == (stage == 3));
    check_holds(launch["command"], {"OMP_NUM_THREADS=$(nproc) accelerate"});
  }
}

TEST_CASE("the usual fine-tuning jobs end in a launch") {
  check_holds(
      trainer_launch("llama-3-70b --cluster rtx-4090:2 --lora-rank 16 --base-weights nf4")["text"],
      {R"("meta-llama/Meta-Llama-3-70B")", R"("bnb_4bit_quant_storage": "bfloat16")",
       R"("bnb_4bit_use_double_quant": True)", R"(device = "cpu")"});
  check_holds(trainer_launch("llama-3-8b --cluster h100:1")["text"], {"offload"});
  check_holds(trainer_launch("qwen3-30b-a3b --cluster h100:4 --lora-rank 16 --lora-on all")["text"],
              {R"("experts.gate_up_proj")", R"("experts.down_proj")", R"("self_attn.o_proj")"});
  check_holds(
      trainer_launch("llama-3.1-8b --cluster h100:1 --lora-rank 16 --seq-len 131072")["text"],
      {R"("max_length": 131072)", "TRAINER = trl.SFTTrainer"});
}

TEST_CASE("accelerate is started on each of several nodes") {
  const Json launch = trainer_launch("llama-3-8b --cluster h100:16 --dp 16 --global-batch 16");
  CHECK(launch["config"]["num_machines"] == 2);
  CHECK(launch["config"]["num_processes"] == 16);
  check_holds(launch["command"], {R"(--machine_rank "${NODE_RANK:-0}")", "${MASTER_ADDR"});
  check_holds(launch["slurm"], {"--nodes=2", launch["command"]});
}

TEST_CASE("a checkpoint's name stays text in the script, and an unknown one is asked for") {
  const Scratch scratch;
  const std::string config = R"({"model_type": "llama", "num_hidden_layers": 2})";
  const Words flags = {"--cluster", "h100:1", "--target", "transformers", "-o", scratch.path("p")};
  const std::string folder = scratch.path("a\"\nimport os #: end");
  std::filesystem::create_directory(folder);
  write_atomically(folder + "/config.json", config);
  json_of(Words{"plan", folder} + flags);
  const std::string text = json_of({"export", scratch.path("p")})["text"];
  check_holds(text, {R"(a\"\nimport os #: end")"});
  check_lacks(text, {"\nimport os #"});

  const Json packed = small_launch("--cluster h100:1 --lora-rank 8 --base-weights gptq-int4");
  check_holds(packed["command"], {R"(--model "$MODEL")"});
  check_holds(packed["text"], {"MODEL: str | None = None", "that gptq has quantised"});
}

TEST_CASE("another target's plan takes the sharding that has its layout") {
  const Scratch scratch;
  json_of(split(fmt::format("plan {} --cluster h100:4 --target torchtitan --dp 4 --zero 3 "
                            "--recompute full",
                            kSmallJob),
                ' ') +
          Words{"-o", scratch.path("plan.json")});
  const Json launch = json_of({"export", scratch.path("plan.json"), "--to", "transformers"});
  CHECK(launch["config"]["distributed_type"] == "FSDP");
}

TEST_CASE("Llama 4 is refused, as transformers runs all its experts on every token") {
  for (const char* target : {"transformers", "deepspeed"}) {
    const Reply reply = command(
        {"plan", "llama-4-scout", "--cluster", "h100:8", "--lora-rank", "8", "--target", target});
    CHECK(reply.status == 2);
    check_holds(reply.err, {"all of Llama 4's experts"});
  }
}

TEST_CASE("what Trainer cannot launch is refused with its reason") {
  const std::string lora = "--lora-rank 8 ";
  const std::vector<std::pair<std::string, std::string>> refusals = {
      {"--dtype fp8", "the dtype is fp8"},
      {"--dtype fp16 --set master_weights=false", "vanish in fp16"},
      {"--set autocast=false --set sharding=ddp", "compute in fp32"},
      {"--set master_weights=false --set sharding=deepspeed", "DeepSpeed's master weights"},
      {"--set master_weights=false --set autocast=true --set sharding=fsdp", "under autocast"},
      {"--optimizer adam8bit --set sharding=fsdp", "optimizers of bitsandbytes"},
      {"--optimizer adam8bit --offload all", "with ddp, DDP offloads no state; with fsdp, the"},
      {"--optimizer sgd --set paged_optimizer=true", "no paged form"},
      {"--optimizer muon --set sharding=deepspeed", "flattens"},
      {"--set kernels=foak", "foak"},
      {"--set kbit_upcast=true", "there are none"},
      {"--freeze down", "some parameters are frozen"},
      {"--dtype fp32 --mean-len 100 --packing on", "has no fp32"},
      {lora + "--lora-on logits", "no adapter on the head"},
      {lora + "--base-weights fp8", "weights that fp8 has quantised"},
      {lora + "--base-weights int8 --set sharding=fsdp", "only the 4 bits"},
      {lora + "--base-weights nf4 --set sharding=deepspeed", "cannot shard quantised weights"}};
  const auto refusal_of = [](const std::string& job) -> std::string {
    CAPTURE(job);
    return json_of(split("plan --target transformers " + job, ' '), 2)["error"];
  };
  for (const auto& [flags, reason] : refusals)
    check_holds(refusal_of(fmt::format("{} --cluster h100:2 {}", kSmallJob, flags)), {reason});
  check_holds(refusal_of("gemma-2-9b --cluster v100:8"), {"SDPA cannot cap"});
  check_holds(refusal_of("gpt2 --cluster h100:1 --set kernels=liger"), {"no kernels for gpt2"});
  check_holds(refusal_of("qwen3-30b-a3b --cluster h100:8 --optimizer muon"), {"stack of experts"});
  check_holds(refusal_of("deepseek-v3.2 --cluster h200:256"), {"sparse attention"});
}

}  // namespace
}  // namespace tp_plan::testing
