#include "exports/transformers_choices.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cost/frameworks/target.hpp"
#include "exports/transformers_model.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

/// The families in which Liger replaces the norms, the gated activation and the loss. It leaves a
/// model that it does not know as it is, without an error.
constexpr auto kLigerFamilies = std::to_array<std::string_view>({"deepseek_v2",  "deepseek_v3",
                                                                 "gemma",        "gemma2",
                                                                 "gemma3",       "gemma3_text",
                                                                 "gemma4",       "gemma4_text",
                                                                 "glm4",         "gpt_oss",
                                                                 "granite",      "llama",
                                                                 "ministral",    "mistral",
                                                                 "mixtral",      "muse_glimmer",
                                                                 "olmo2",        "olmo3",
                                                                 "phi3",         "qwen2",
                                                                 "qwen3",        "qwen3_5",
                                                                 "qwen3_5_moe",  "qwen3_5_text",
                                                                 "qwen3_moe",    "qwen3_5_moe_text",
                                                                 "qwen3_next",   "qwen3_vl",
                                                                 "qwen3_vl_moe", "smollm3"});

std::string trainer_attention(const ExportWorkload& request, bool separates_documents) {
  if (!request.target.traits.flash_attention) return "eager";
  std::string usual =
      attention_implementation(request.model, request.workload, request.cluster.device);
  const bool wants_flash =
      separates_documents || request.target.setting("attention") == "flash_attention_2";
  return usual == "sdpa" && wants_flash ? "flash_attention_2" : usual;
}

void check_trainer_precision(const ExportWorkload& request, const TrainerChoices& choices) {
  const Workload& workload = request.workload;
  if (workload.quantised)
    throw Obstacle(fmt::format("the dtype is {}", name_of(workload.precision())),
                   {.dtype = DType::Bf16});
  if (workload.dtype == DType::Fp32) return;
  if (choices.master_weights) {
    if (choices.mixes_precision || request.model.adapters) return;
    throw Obstacle("without autocast, master weights would also compute in fp32");
  }
  if (workload.dtype == DType::Fp16)
    throw Obstacle(
        "small gradients and moments vanish in fp16 without master weights; leave master_weights "
        "on",
        request.cluster.device.computes_in(DType::Bf16) ? RequestChange{.dtype = DType::Bf16}
                                                        : RequestChange{});
  if (choices.sharding == "deepspeed")
    throw Obstacle("the launch keeps DeepSpeed's master weights");
  if (choices.sharding == "fsdp" && choices.mixes_precision)
    throw Obstacle("under autocast, accelerate gives FSDP master weights");
}

void check_trainer_attention(const ExportWorkload& request, const TrainerChoices& choices) {
  if (choices.attention == "sdpa" && request.model.spec.scores.contains("soft_cap"))
    throw Obstacle(
        "SDPA cannot cap the scores, and FlashAttention 2 needs Ampere; add --set "
        "flash_attention=false");
  if (choices.separates_documents && request.model.spec.scores.contains("alibi"))
    throw Obstacle("attention with ALiBi cannot keep packed samples apart; add --packing off");
  if (choices.attention != "flash_attention_2") return;
  const char* const why = choices.separates_documents ? ", which keeps packed samples apart," : "";
  if (is_before_ampere(request.cluster.device))
    throw Obstacle(fmt::format("FlashAttention 2{} needs Ampere or a later GPU{}", why,
                               choices.separates_documents ? "; add --packing off" : ""));
  if (request.workload.dtype == DType::Fp32)
    throw Obstacle(fmt::format("FlashAttention 2{} has no fp32", why), {.dtype = DType::Bf16});
}

void check_trainer_kernels(const ExportWorkload& request) {
  const Target& target = request.target;
  if (target.is_on("compiled")) throw Obstacle("the launch does not compile the model");
  const std::string kernels = target.setting("kernels");
  if (kernels != "none" && kernels != "liger")
    throw Obstacle(fmt::format("the kernels {} are not TRL's; take liger", kernels));
  const bool fuses_loss = target.is_on("fused_cross_entropy");
  if ((kernels == "liger" || fuses_loss) &&
      std::ranges::count(kLigerFamilies, request.model.outer_type) == 0)
    throw Obstacle(fmt::format("Liger has no kernels for {}", request.model.outer_type));
  if (fuses_loss && request.workload.chunked_loss)
    throw Obstacle("the fused cross entropy takes whole logits, and a chunked loss has none");
}

void check_trainer_optimizer(const ExportWorkload& request, const TrainerChoices& choices) {
  const Optimizer optimizer = request.workload.optimizer;
  const bool is_paged = request.target.is_on("paged_optimizer");
  if (is_paged && optimizer != Optimizer::AdamW && optimizer != Optimizer::Adam8Bit)
    throw Obstacle(fmt::format("{} has no paged form", name_of(optimizer)),
                   {.optimizer = Optimizer::AdamW});
  if ((is_paged || optimizer == Optimizer::Adam8Bit) && choices.sharding != "ddp")
    throw Obstacle("the optimizers of bitsandbytes take no sharded or offloaded parameters",
                   {.optimizer = Optimizer::AdamW});
  if (optimizer != Optimizer::Muon) return;
  const RequestChange adamw{.optimizer = Optimizer::AdamW};
  if (choices.sharding == "deepspeed")
    throw Obstacle("ZeRO flattens the matrices that PyTorch's Muon needs", adamw);
  if (request.workload.offload != Offload::None)
    throw Obstacle("an offloaded Muon would multiply its matrices on the host", adamw);
  if (std::ranges::any_of(request.graph.tensors,
                          [](const Tensor& tensor) { return tensor.of_experts && !tensor.frozen; }))
    throw Obstacle("PyTorch's Muon takes no stack of experts", adamw);
}

void check_trainer_quantisation(const ExportWorkload& request, const TrainerChoices& choices) {
  const std::string& method = choices.quantisation;
  if (method.empty()) {
    if (request.target.is_on("kbit_upcast"))
      throw Obstacle("kbit_upcast is for quantised weights, and there are none");
    return;
  }
  if (method != "bitsandbytes" && method != "gptq" && method != "awq")
    throw Obstacle(fmt::format(
        "Trainer cannot train through weights that {} has quantised; add --base-weights bf16, and "
        "take a 16-bit checkpoint",
        method));
  if (!request.model.adapters) throw Obstacle("quantised weights are frozen; add --lora-rank");
  if (method != "bitsandbytes" && request.model.has_experts())
    throw Obstacle(fmt::format("{} has no kernels for the fused experts of transformers", method));
  if (choices.sharding == "deepspeed")
    throw Obstacle("ZeRO cannot shard quantised weights as they are loaded");
  if (choices.sharding != "fsdp") return;
  if (!choices.has_4_bits())
    throw Obstacle("of quantised weights, FSDP shards only the 4 bits of bitsandbytes");
  if (choices.bitsandbytes.value("bnb_4bit_quant_storage", Json()) == "uint8")
    throw Obstacle(
        "FSDP does not shard the bytes in which this checkpoint stores its 4 bits; plan the 16-bit "
        "one with --base-weights nf4");
}

void check_trainer_task(const ExportWorkload& request, const TrainerChoices& choices) {
  const Workload& workload = request.workload;
  if (workload.offload == Offload::Optimizer && choices.sharding != "deepspeed")
    throw Obstacle("only DeepSpeed offloads the optimizer alone");
  if (workload.offload == Offload::All && choices.sharding == "ddp")
    throw Obstacle("DDP offloads no state");
  if (request.model.is_partly_frozen)
    throw Obstacle("some parameters are frozen, and the script trains either all or adapters");
  if (request.model.adapters && request.model.adapters->adapts_head)
    throw Obstacle("TRL takes no adapter on the head");
  if (request.model.adapters && request.model.type == "nemotron_h") {
    std::vector<std::string> others = request.model.adapters->modules;
    if (std::erase(others, "out_proj") > 0)
      throw Obstacle(fmt::format(
          "PEFT takes no adapter on the output of a Mamba mixer; name the others with --lora-on {}",
          join(others, ",")));
  }
  if (!workload.has_reference) return;
  if (!workload.chunked_loss)
    throw Obstacle("TRL's DPO always has a chunked loss; add --chunked-loss on");
  if (choices.separates_documents)
    throw Obstacle("TRL's DPO does not pack its pairs; add --packing off");
}

}  // namespace

TrainerChoices::TrainerChoices(const ExportWorkload& request)
    : sharding(request.target.setting("sharding")),
      quantisation(frozen_quantisation(request.graph)),
      bitsandbytes(Json::object()),
      master_weights(request.target.is_on("master_weights")),
      separates_documents(request.workload.mean_len && request.workload.packing) {
  attention = trainer_attention(request, separates_documents);
  // DeepSpeed has no autocast. The same argument turns on its own 16-bit mode.
  mixes_precision = request.workload.dtype != DType::Fp32 &&
                    (sharding == "deepspeed" || request.target.is_on("autocast"));
  const Json stated = (*request.graph.document)["config"].value("quantization_config", Json());
  if (quantisation == "bitsandbytes" && stated.is_object()) bitsandbytes = stated;
}

bool TrainerChoices::has_4_bits() const {
  return bitsandbytes.value("load_in_4bit", Json()) == true;
}

void check_trainer_workload(const ExportWorkload& request) {
  const TrainerChoices choices(request);
  check_transformers_model(request.model, request.workload);
  check_trainer_precision(request, choices);
  check_trainer_attention(request, choices);
  check_trainer_kernels(request);
  check_trainer_optimizer(request, choices);
  check_trainer_quantisation(request, choices);
  check_trainer_task(request, choices);
}

}  // namespace tp_plan
