#include <fmt/ranges.h>

#include <algorithm>

#include "cost/frameworks/target.hpp"
#include "exports/exporters.hpp"
#include "exports/megatron_model.hpp"
#include "exports/plan_facts.hpp"
#include "exports/transformers_model.hpp"
#include "io/plain_text.hpp"
#include "planner/target_rules.hpp"

// DeepSpeed can split a transformers model by itself, except for a pipeline or for sequence
// parallelism under tp. Those need the model code of Megatron-DeepSpeed.

namespace tp_plan {
namespace {

bool runs_transformers(const Target& target) { return target.program == "transformers"; }

void check_deepspeed_workload(const ExportWorkload& request) {
  const Workload& workload = request.workload;
  if (workload.tp_overlap)
    throw Obstacle("tp's collectives run beside their GEMMs", {.tp_overlap = false});
  if (workload.quantised)
    throw Obstacle(fmt::format("the dtype is {}", name_of(workload.precision())),
                   {.dtype = DType::Bf16});
  if (workload.optimizer != Optimizer::AdamW && workload.optimizer != Optimizer::Sgd)
    throw Obstacle(fmt::format("the optimizer is {}", name_of(workload.optimizer)),
                   {.optimizer = Optimizer::AdamW});
  if (!runs_transformers(request.target)) {
    Flags unused;
    add_megatron_deepspeed_model(request.model, workload.seq_len, unused);
    if (request.model.adapters || request.model.is_partly_frozen)
      throw Obstacle("some parameters are frozen");
    if (workload.dtype == DType::Fp32) throw Obstacle("its FlashAttention has no fp32");
    return;
  }
  check_transformers_model(request.model, workload);
  const std::string method = frozen_quantisation(request.graph);
  if (!method.empty() &&
      std::ranges::count(request.target.rules.unsplit_quantisations, method) == 0)
    throw Obstacle(fmt::format(
        "transformers cannot train through weights that {} has quantised; plan a 16-bit checkpoint",
        method));
}

Json base_config(const Plan& plan) {
  const Workload& workload = plan.workload;
  Json config = {{"train_batch_size", workload.global_batch},
                 {"train_micro_batch_size_per_gpu", plan.micro_batch()},
                 {"gradient_accumulation_steps", plan.layout.micro_batches},
                 {"zero_optimization", {{"stage", plan.layout.zero}}}};
  if (plan.layout.zero > 1) config["zero_optimization"]["overlap_comm"] = true;
  if (runs_transformers(plan.target))
    config["zero_optimization"] = zero_optimization(plan.layout.zero);
  if (workload.dtype != DType::Fp32) config[name_of(workload.dtype)]["enabled"] = true;
  if (workload.optimizer == Optimizer::Sgd) config["zero_allow_untested_optimizer"] = true;
  return config;
}

Flags megatron_deepspeed_flags(const Export& request) {
  const Plan& plan = request.plan;
  const Layout& layout = plan.layout;
  Flags flags;
  flags.add("--deepspeed");
  flags.add("--deepspeed_config", request.file);
  flags.add("--zero-stage", layout.zero);
  flags.add("--tensor-model-parallel-size", layout.tp());
  flags.add_if(plan.sequence_parallel(), "--sequence-parallel");
  flags.add("--pipeline-model-parallel-size", layout.pp);
  flags.add_if(layout.pp == 1, "--no-pipeline-parallel");
  add_megatron_deepspeed_model(request.model, plan.workload.seq_len, flags);
  const Recompute level = uniform_recompute(plan);
  flags.add_if(level == Recompute::Full, "--checkpoint-activations");
  flags.add_if(level == Recompute::Full, "--deepspeed-activation-checkpointing");
  flags.add_if(level == Recompute::Selective, "--recompute-granularity", "selective");
  flags.add_if(plan.target->traits.flash_attention, "--use-flash-attn-v2");
  add_megatron_workload(plan, flags);
  flags.add("--train-iters", 20);
  flags.add("--log-interval", 1);
  flags.add("--lr", 1e-4);
  flags.add("--tokenizer-type", "HFTokenizer");
  flags.add("--tokenizer-model", request.model.location);
  return flags;
}

void add_megatron_deepspeed(const Export& request, const Hosts& hosts, Json& settings,
                            Launch& launch) {
  const Flags flags = megatron_deepspeed_flags(request);
  settings["arguments"] = flags.words();
  // Megatron-DeepSpeed has no mock data, so the user must supply some.
  launch.command =
      fmt::format("CUDA_DEVICE_MAX_CONNECTIONS=1 {} pretrain_gpt.py{} \\\n  --data-path \"$DATA\"",
                  torchrun(hosts), flags.text());
  launch.record_source = "save the output of the first and the last node in one file";
  launch.steps = {"Run it in Megatron-DeepSpeed's folder, with DATA set to your indexed data."};
  launch.installs.insert(launch.installs.end(),
                         {"Megatron-DeepSpeed, from its repository",
                          request.plan.cluster.device.is_amd() ? "ROCm's build of Apex"
                                                               : "Apex with its CUDA extensions"});
  if (request.plan.target->traits.flash_attention) launch.installs.emplace_back("flash-attn 2");
}

std::string expert_preset(const std::string& type) {
  if (type == "qwen3_5_moe_text") return "qwen3_5_moe";
  return type == "qwen2_moe" ? "qwen3_moe" : type;
}

void add_automatic_splits(const Export& request, Json& config) {
  const Layout& layout = request.plan.layout;
  if (layout.tp() > 1) {
    config["tensor_parallel"]["autotp_size"] = layout.tp();
    // DeepSpeed would check the batch size against all ranks before it has set up tp. It derives
    // the value anyway.
    config.erase("train_batch_size");
  }
  if (layout.cp > 1)
    config.update({{"sequence_parallel_size", layout.cp}, {"data_parallel_size", layout.dp}});
  if (layout.ep > 1) {
    config["expert_parallel"] = {{"enabled", true},
                                 {"autoep_size", layout.ep},
                                 {"preset_model", expert_preset(request.model.type)}};
  }
}

/// Adds the command, the steps that are left to the user's script, and the packages that they need.
void add_transformers(const Export& request, const Hosts& hosts, Launch& launch) {
  const Plan& plan = request.plan;
  const std::string attention =
      attention_implementation(request.model, plan.workload, plan.cluster.device);
  launch.command =
      fmt::format("{} train.py --deepspeed {}", torchrun(hosts), shell_word(request.file));
  launch.record_source = "save the output, or take a Trainer's trainer_state.json";
  std::vector<std::string>& steps = launch.steps;
  steps = {
      "train.py stands for your own script, which gives this config and a transformers model to "
      "deepspeed.initialize or to a Trainer.",
      workload_step(plan),
      fmt::format("Load the model with attn_implementation=\"{}\" and use_cache=False, give it "
                  "no attention mask, and take a fused optimizer.",
                  attention)};
  launch.installs.emplace_back("accelerate, for a Trainer");
  if (attention == "flash_attention_2") launch.installs.emplace_back("flash-attn 2");
  for (std::string& name : recurrence_kernels(request.model.spec))
    launch.installs.push_back(std::move(name));
  if (request.model.is_multimodal && plan.layout.ep > 1)
    steps.emplace_back("Load the text model alone, as DeepSpeed finds no experts in the whole.");
  if (plan.layout.cp > 1)
    steps.emplace_back(
        "Split the sequences with UlyssesSPAttentionHF and UlyssesSPDataLoaderAdapter.");
  if (uniform_recompute(plan) == Recompute::Full)
    steps.emplace_back("Call model.gradient_checkpointing_enable().");
  if (const auto& adapters = request.model.adapters) {
    steps.push_back(fmt::format("Add PEFT's LoraConfig(r={}, lora_alpha={}, target_modules={}).",
                                adapters->rank, adapters->alpha, Json(adapters->modules).dump()));
    if (!adapters->expert_parameters.empty())
      steps.push_back(fmt::format("For the experts, also give it target_parameters={}.",
                                  Json(adapters->expert_parameters).dump()));
    launch.installs.emplace_back("peft");
  }
  if (request.model.is_partly_frozen) steps.emplace_back("Freeze what the plan freezes.");
  if (plan.layout.ep > 1)
    steps.emplace_back("The prediction is for balanced experts: add the routers' auxiliary loss.");
  if (const std::string method = frozen_quantisation(plan.graph); !method.empty()) {
    steps.push_back(fmt::format("Load the checkpoint as {} has quantised it.", method));
    const char* const loader = method == "fp8" ? "kernels" : "gptqmodel";
    launch.installs.emplace_back(method == "bitsandbytes" ? "bitsandbytes" : loader);
  }
}

Launch deepspeed_launch(const Export& request) {
  const Plan& plan = request.plan;
  const Hosts hosts(plan.cluster, plan.cluster.devices);
  Json settings = {{"config", base_config(plan)}};
  Launch launch;
  // DeepSpeed reports its speed only with both of these.
  settings["config"].update({{"steps_per_print", 5}, {"log_level", "info"}});
  launch.record_file = "train.log";
  launch.installs = {"deepspeed 0.20", "transformers 5"};
  if (plan.cluster.device.is_amd()) launch.installs.emplace_back("PyTorch for ROCm");
  if (runs_transformers(plan.target)) {
    add_automatic_splits(request, settings["config"]);
    add_transformers(request, hosts, launch);
  } else {
    add_megatron_deepspeed(request, hosts, settings, launch);
  }
  launch.steps.push_back(installs_text(launch.installs));
  if (hosts.count > 1) launch.steps.push_back(hosts.instructions());
  launch.file = json_text(settings["config"]);
  launch.settings = std::make_shared<const Json>(std::move(settings));
  launch.slurm = slurm_script(launch.command, plan.cluster, hosts);
  return launch;
}

}  // namespace

Exporter deepspeed_exporter() {
  return {"deepspeed", "ds_config.json", check_deepspeed_workload, deepspeed_launch};
}

}  // namespace tp_plan
