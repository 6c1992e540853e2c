#include <fmt/ranges.h>

#include <algorithm>

#include "core/plain_text.hpp"
#include "exports/exporters.hpp"
#include "exports/megatron_model.hpp"
#include "exports/plan_facts.hpp"

// DeepSpeed splits a transformers model by itself, but for pipelines and sequence parallelism
// beside tp. Those take the model code of Megatron-DeepSpeed.

namespace tp_plan {
namespace {

void check_deepspeed_job(const ModelFacts& /*model*/, const Workload& workload) {
  if (workload.tp_overlap)
    throw Obstacle("tp's collectives run beside their products", {"--tp-overlap", "off"});
  if (workload.fp8) throw Obstacle("the dtype is fp8", {"--dtype", "bf16"});
  if (workload.optimizer == Optimizer::Adam8Bit)
    throw Obstacle("the optimizer is adam8bit", {"--optimizer", "adamw"});
}

Json base_config(const Plan& plan) {
  const Workload& workload = plan.workload;
  Json config = {{"train_batch_size", workload.global_batch},
                 {"train_micro_batch_size_per_gpu", plan.micro_batch()},
                 {"gradient_accumulation_steps", plan.layout.micro_batches},
                 {"zero_optimization", {{"stage", plan.layout.zero}}}};
  if (plan.layout.zero > 1) config["zero_optimization"]["overlap_comm"] = true;
  if (workload.dtype != DType::Fp32) config[name_of(workload.dtype)]["enabled"] = true;
  if (workload.optimizer == Optimizer::Sgd) config["zero_allow_untested_optimizer"] = true;
  return config;
}

std::string megatron_deepspeed_command(const Export& job, const Hosts& hosts) {
  const Plan& plan = job.plan;
  const Layout& layout = plan.layout;
  Flags flags;
  flags.add("--deepspeed");
  flags.add("--deepspeed_config", job.file);
  flags.add("--zero-stage", layout.zero);
  flags.add("--tensor-model-parallel-size", layout.tp());
  flags.add_if(plan.sequence_parallel(), "--sequence-parallel");
  flags.add("--pipeline-model-parallel-size", layout.pp);
  flags.add_if(layout.pp == 1, "--no-pipeline-parallel");
  try {
    add_megatron_deepspeed_model(job.model, plan.workload.seq_len, flags);
    if (job.model.adapters || job.model.is_partly_frozen)
      throw Obstacle("some parameters are frozen");
    if (layout.cp > 1) throw Obstacle("the plan has cp too");
    if (!has_even_chunks(layout)) throw Obstacle("the stages differ in length");
    if (has_pipelines_inside(layout)) throw Obstacle("each pipeline's ranks are consecutive");
  } catch (const Obstacle& obstacle) {
    throw Obstacle(
        fmt::format("{} takes the model code of Megatron-DeepSpeed, which is of no use if {}",
                    layout.pp > 1 ? "a pipeline" : "sequence parallelism", obstacle.what()),
        {"--pp", "1", "--sequence-parallel", "off"});
  }
  const Recompute level = uniform_recompute(plan);
  flags.add_if(level == Recompute::Full, "--checkpoint-activations");
  flags.add_if(level == Recompute::Full, "--deepspeed-activation-checkpointing");
  flags.add_if(level == Recompute::Selective, "--recompute-granularity", "selective");
  flags.add_if(plan.workload.dtype != DType::Fp32, "--use-flash-attn-v2");
  add_megatron_workload(plan, flags);
  // It has no mock data.
  return fmt::format(
      "CUDA_DEVICE_MAX_CONNECTIONS=1 {} pretrain_gpt.py{} \\\n  --train-iters 20 --lr 0.0001 "
      R"(--data-path "$DATA" --tokenizer-type HFTokenizer --tokenizer-model {})",
      torchrun(hosts), flags.text(), shell_word(job.model.location));
}

void add_automatic_experts(const Export& job, Json& config) {
  const Layout& layout = job.plan.layout;
  const std::string& type = job.model.type;
  if (layout.tp() > 1 && layout.ep == 1) throw Obstacle("experts beside tp need ep", {"--tp", "1"});
  if (job.plan.workload.expert_capacity) throw Obstacle("experts drop tokens past a capacity");
  if (layout.ep == 1) return;
  const std::string preset = type == "qwen2_moe" ? "qwen3_moe" : type;
  const std::vector<std::string> presets = {"mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3"};
  if (std::ranges::count(presets, preset) == 0)
    throw Obstacle(
        fmt::format("ep = {}, where it knows the experts only of {}", layout.ep, join(presets)),
        {"--ep", "1", "--tp", "1"});
  config["expert_parallel"] = {
      {"enabled", true}, {"autoep_size", layout.ep}, {"preset_model", preset}};
}

/// Returns what the user's script must do itself.
std::vector<std::string> add_automatic_splits(const Export& job, Json& config) {
  const Plan& plan = job.plan;
  const Layout& layout = plan.layout;
  std::vector<std::string> steps = {
      "train.py stands for your own script, which gives this config and a transformers model to "
      "deepspeed.initialize or to a Trainer. The plan's times are those of Megatron-DeepSpeed.",
      workload_step(plan)};
  if (layout.tp() > 1) {
    if (job.model.type == "gpt2")
      throw Obstacle("its automatic tp does not know GPT-2", {"--tp", "1"});
    if (layout.cp > 1) throw Obstacle("its automatic tp does not go with cp", {"--cp", "1"});
    config["tensor_parallel"]["autotp_size"] = layout.tp();
  }
  if (layout.cp > 1) {
    config.update({{"sequence_parallel_size", layout.cp}, {"data_parallel_size", layout.dp}});
    steps.emplace_back(
        "Split the sequences with UlyssesSPAttentionHF and UlyssesSPDataLoaderAdapter.");
  }
  if (job.model.has_experts()) add_automatic_experts(job, config);
  // Selective recomputation is that of attention, which a fused kernel does anyway.
  if (uniform_recompute(plan) == Recompute::Full)
    steps.emplace_back("Call model.gradient_checkpointing_enable().");
  if (const auto& adapters = job.model.adapters)
    steps.push_back(fmt::format("Add PEFT's LoraConfig(r={}, lora_alpha={}, target_modules={}).",
                                adapters->rank, adapters->alpha, Json(adapters->modules).dump()));
  if (job.model.is_partly_frozen) steps.emplace_back("Freeze what the plan freezes.");
  return steps;
}

Launch deepspeed_launch(const Export& job) {
  const Plan& plan = job.plan;
  const Hosts hosts(plan.cluster, plan.cluster.devices);
  Json config = base_config(plan);
  Launch launch;
  if (plan.layout.pp > 1 || plan.sequence_parallel()) {
    launch.command = megatron_deepspeed_command(job, hosts);
    launch.steps = {"Run it in Megatron-DeepSpeed's folder, with DATA set to your indexed data."};
  } else {
    launch.steps = add_automatic_splits(job, config);
    launch.command =
        fmt::format("{} train.py --deepspeed {}", torchrun(hosts), shell_word(job.file));
  }
  if (hosts.count > 1) launch.steps.push_back(hosts.instructions());
  launch.file = json_text(config);
  launch.settings = std::make_shared<const Json>(Json{{"config", std::move(config)}});
  return launch;
}

}  // namespace

Exporter deepspeed_exporter() {
  return {"deepspeed", "ds_config.json", check_deepspeed_job, deepspeed_launch};
}

}  // namespace tp_plan
