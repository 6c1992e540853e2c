#include "exports/transformers_script.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cost/frameworks/target.hpp"
#include "exports/data.hpp"
#include "exports/plan_facts.hpp"
#include "exports/python_source.hpp"
#include "exports/transformers_model.hpp"

namespace tp_plan {
namespace {

std::string trainer_optimizer(const Plan& plan) {
  const bool is_paged = plan.target->is_on("paged_optimizer");
  switch (plan.workload.optimizer) {
    case Optimizer::AdamW: return is_paged ? "paged_adamw_32bit" : "adamw_torch_fused";
    case Optimizer::Adam8Bit: return is_paged ? "paged_adamw_8bit" : "adamw_8bit";
    case Optimizer::Sgd: return "sgd";
    case Optimizer::Muon: break;  // The script makes it.
  }
  return "";
}

Json trainer_deepspeed_config(const Plan& plan) {
  const Workload& workload = plan.workload;
  // One GPU shards nothing, but DeepSpeed offloads only under ZeRO.
  int stage = plan.layout.zero;
  if (workload.offload != Offload::None)
    stage = std::max(stage, workload.offload == Offload::All ? 3 : 2);
  Json zero = zero_optimization(stage);
  const Json host = {{"device", "cpu"}, {"pin_memory", true}};
  if (workload.offload != Offload::None) zero["offload_optimizer"] = host;
  if (workload.offload == Offload::All) zero["offload_param"] = host;
  if (stage == 3) zero["stage3_gather_16bit_weights_on_model_save"] = true;
  Json config = {{"train_micro_batch_size_per_gpu", "auto"},
                 {"gradient_accumulation_steps", "auto"},
                 {"gradient_clipping", "auto"},
                 {"zero_optimization", std::move(zero)}};
  if (workload.dtype != DType::Fp32) config[name_of(workload.dtype)]["enabled"] = true;
  // accelerate would otherwise put Adam in the place of any offloaded optimizer.
  if (workload.optimizer == Optimizer::Sgd) config["zero_force_ds_cpu_optimizer"] = false;
  return config;
}

void add_liger_arguments(const Target& target, Json& arguments) {
  const bool has_modules = target.setting("kernels") == "liger";
  const bool has_loss = target.is_on("fused_cross_entropy");
  if (!has_modules && !has_loss) return;
  Json kernels = {{"cross_entropy", has_loss}};
  for (const char* name : {"rope", "rms_norm", "swiglu", "geglu", "layer_norm"}) {
    if (!has_modules) kernels[name] = false;
  }
  arguments.update({{"use_liger_kernel", true}, {"liger_kernel_config", std::move(kernels)}});
}

Json bitsandbytes_arguments(const Workload& workload, const TrainerChoices& choices) {
  if (!choices.has_4_bits()) return {{"load_in_8bit", true}};
  const std::string dtype = torch_dtype_name(workload.dtype);
  const Json& stated = choices.bitsandbytes;
  Json arguments = {
      {"load_in_4bit", true},
      {"bnb_4bit_quant_type", stated.value("bnb_4bit_quant_type", Json("fp4"))},
      {"bnb_4bit_use_double_quant", stated.value("bnb_4bit_use_double_quant", Json(false))},
      {"bnb_4bit_compute_dtype", dtype}};
  // FSDP shards only floats.
  if (choices.sharding == "fsdp") arguments["bnb_4bit_quant_storage"] = dtype;
  return arguments;
}

/// transformers renames these modules as it loads them.
std::string loaded_module_path(const std::string& path) {
  const std::size_t dot = path.find('.');
  const std::string parent = path.substr(0, dot);
  if (parent == "shared_mlp" || parent == "share_expert")
    return "shared_experts" + path.substr(dot);
  const bool is_forget_gate = path == "self_attn.f_a_proj" || path == "self_attn.f_b_proj";
  return is_forget_gate ? "forget_gate" + path.substr(dot) : path;
}

std::map<std::string, std::string> script_constants(const Export& request,
                                                    const TrainerChoices& choices) {
  const Workload& workload = request.plan.workload;
  const ModelFacts& model = request.model;
  const std::string dtype = "torch." + torch_dtype_name(workload.dtype);
  // FSDP and DeepSpeed make their own master weights, shard by shard.
  const bool loads_masters = choices.master_weights && !model.adapters && choices.sharding == "ddp";
  const std::optional<std::string> checkpoint = default_checkpoint(request, choices);
  const char* const task = workload.has_reference ? "DPO" : "SFT";
  return {
      {"MODEL", checkpoint ? python_string(*checkpoint) : "None"},
      {"LOADER", model.is_multimodal ? "transformers.AutoModelForImageTextToText"
                                     : "transformers.AutoModelForCausalLM"},
      {"CONFIG", fmt::format("trl.{}Config", task)},
      {"TRAINER", workload.chunked_loss ? fmt::format("trl.{}Trainer", task) : "StockLossTrainer"},
      {"DTYPE", loads_masters ? "torch.float32" : dtype},
      {"REFERENCE_DTYPE", dtype},
      {"ADAPTER_DTYPE", choices.master_weights ? "torch.float32" : dtype},
      {"ATTENTION", python_string(choices.attention)},
      {"QUANTISATION", python_value(bitsandbytes_arguments(workload, choices))},
      {"ADAPTERS", model.adapters ? python_value(lora_arguments(model)) : ""},
      {"ARGUMENTS", python_value(training_arguments(request, choices))}};
}

std::map<std::string, bool> script_conditions(const Export& request,
                                              const TrainerChoices& choices) {
  const Workload& workload = request.plan.workload;
  const bool has_adapters = request.model.adapters.has_value();
  const bool is_fsdp = choices.sharding == "fsdp";
  const bool is_quantised = !choices.quantisation.empty();
  const bool quantises = choices.quantisation == "bitsandbytes";
  return {
      {"fsdp", is_fsdp},
      {"adapters", has_adapters},
      {"casts_adapters", has_adapters && choices.sharding != "deepspeed"},
      {"autocasts_adapters", has_adapters && choices.mixes_precision && choices.sharding == "ddp"},
      {"quantised", is_quantised},
      {"quantises", quantises},
      {"sharded_nf4", is_quantised && is_fsdp},
      {"loads_on_device", is_quantised && !is_fsdp},
      {"needs_quantised_checkpoint", is_quantised && !quantises},
      {"kbit_upcast", request.plan.target->is_on("kbit_upcast")},
      {"freezes_towers", request.model.is_multimodal && !has_adapters},
      {"chunked_loss", workload.chunked_loss},
      {"stock_loss", !workload.chunked_loss},
      {"muon", workload.optimizer == Optimizer::Muon},
      // Without its adapters, the trained model is its own reference.
      {"reference_copy", workload.has_reference && !has_adapters},
      {"pads", !choices.separates_documents}};
}

}  // namespace

std::string torch_dtype_name(DType dtype) {
  if (dtype == DType::Fp32) return "float32";
  return dtype == DType::Fp16 ? "float16" : "bfloat16";
}

Json lora_arguments(const ModelFacts& model) {
  const Adapters& adapters = *model.adapters;
  Json arguments = {
      {"r", adapters.rank}, {"lora_alpha", adapters.alpha}, {"target_modules", Json::array()}};
  for (const std::string& path : adapters.module_paths)
    arguments["target_modules"].push_back(loaded_module_path(path));
  if (!adapters.expert_parameters.empty())
    arguments["target_parameters"] = adapters.expert_parameters;
  if (model.is_multimodal) arguments["exclude_modules"] = ".*(vision|visual|audio|projector).*";
  return arguments;
}

std::optional<std::string> default_checkpoint(const Export& request,
                                              const TrainerChoices& choices) {
  // bitsandbytes quantises a 16-bit checkpoint as it is loaded.
  const bool takes_16_bits = choices.quantisation == "bitsandbytes";
  return known_location(request.plan.graph, takes_16_bits);
}

Json training_arguments(const Export& request, const TrainerChoices& choices) {
  const Plan& plan = request.plan;
  const Workload& workload = plan.workload;
  // DPO counts pairs.
  Json arguments = {
      {"output_dir", "trained"},
      {"save_total_limit", 2},
      {"max_length", workload.seq_len},
      {"per_device_train_batch_size", plan.micro_batch() / (workload.has_reference ? 2 : 1)},
      {"gradient_accumulation_steps", plan.layout.micro_batches},
      {"bf16", choices.mixes_precision && workload.dtype == DType::Bf16},
      {"fp16", choices.mixes_precision && workload.dtype == DType::Fp16},
      {"activation_checkpointing", uniform_recompute(plan) == Recompute::Full}};
  if (workload.offload_activations)
    arguments["activation_checkpointing_kwargs"] = {{"use_reentrant", false}, {"offload", true}};
  if (const std::string name = trainer_optimizer(plan); !name.empty()) arguments["optim"] = name;
  if (request.model.adapters) arguments["learning_rate"] = workload.has_reference ? 1e-5 : 1e-4;
  if (!workload.has_reference) arguments["packing"] = !workload.is_padded();
  if (!workload.has_reference && !workload.is_padded())
    arguments["packing_strategy"] = choices.separates_documents ? "bfd" : "wrapped";
  // On Hopper and later, TRL rounds a batch's length up to a multiple of this.
  constexpr int kUsualPadding = 128;
  if (workload.seq_len % kUsualPadding != 0) arguments["pad_to_multiple_of"] = nullptr;
  if (request.model.has_experts()) arguments["router_aux_loss_coef"] = 0.0;
  add_liger_arguments(plan.target, arguments);
  if (choices.sharding == "ddp") arguments["ddp_find_unused_parameters"] = false;
  // FSDP would otherwise keep whole gradients until the last micro-batch.
  if (choices.sharding == "fsdp")
    arguments["accelerator_config"]["gradient_accumulation_kwargs"]["sync_each_batch"] = true;
  if (choices.sharding == "deepspeed") arguments["deepspeed"] = trainer_deepspeed_config(plan);
  return arguments;
}

std::string trl_script(const Export& request, const TrainerChoices& choices) {
  return filled_template(trl_script_py(), script_conditions(request, choices),
                         script_constants(request, choices));
}

}  // namespace tp_plan
