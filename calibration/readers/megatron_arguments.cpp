#include "calibration/readers/megatron_arguments.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.hpp"
#include "core/numerals.hpp"
#include "io/plain_text.hpp"

namespace tp_plan {
namespace {

void state_argument(TrainingRecord& log, JobFact fact, std::optional<std::int64_t> count) {
  if (count) log.state_number(fact, static_cast<double>(*count));
}

void state_megatron_model(const MegatronArguments& arguments, TrainingRecord& log) {
  const auto state = [&](JobFact fact, const char* name) {
    state_argument(log, fact, arguments.count(name));
  };
  if (!arguments.is_hybrid()) state(JobFact::Layers, "num_layers");
  state(JobFact::Hidden, "hidden_size");
  state(JobFact::Heads, "num_attention_heads");
  if (!arguments.is_on("multi_latent_attention"))
    state_argument(log, JobFact::KvHeads, arguments.kv_heads());
  if (!arguments.has_experts()) {
    state(JobFact::Ffn, "ffn_hidden_size");
    if (arguments.has("num_experts")) log.state_number(JobFact::Experts, 0);
    return;
  }
  state(JobFact::Experts, "num_experts");
  state(JobFact::ExpertFfn, "moe_ffn_hidden_size");
  state(JobFact::TopK, "moe_router_topk");
  state(JobFact::Ep, "expert_model_parallel_size");
  state(JobFact::ExpertTp, "expert_tensor_parallel_size");
}

std::string megatron_dispatcher(const MegatronArguments& arguments) {
  const std::string type = arguments.word("moe_token_dispatcher_type");
  if (type != "flex") return type == "allgather" ? "all-gather" : "all-to-all";
  return arguments.word("moe_flex_dispatcher_backend") == "hybridep" ? "hybridep" : "deepep";
}

}  // namespace

std::string MegatronArguments::word(const std::string& name) const {
  const auto found = values_.find(name);
  return found == values_.end() || found->second == "None" ? "" : lower_case(found->second);
}

std::optional<double> MegatronArguments::number(const std::string& name) const {
  std::string text = word(name);
  if (text.empty()) return std::nullopt;
  // Megatron-DeepSpeed has a list of the experts of each layer, usually with one entry for all.
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  constexpr double kLargest = 1e12;
  const std::optional<double> value = parse_number(text);
  if (!value || *value < 0 || *value > kLargest)
    fail(name, fmt::format("is '{}', where a number is expected", shortened(text, 40)),
         "give the log as Megatron wrote it");
  return value;
}

std::optional<std::int64_t> MegatronArguments::count(const std::string& name) const {
  const std::optional<double> value = number(name);
  return value ? std::optional<std::int64_t>(std::llround(*value)) : std::nullopt;
}

std::int64_t MegatronArguments::required(const std::string& name) const {
  const std::int64_t value = count(name).value_or(0);
  if (value == 0)
    fail(name, "is missing",
         "give the whole output of the first node too, or name the plan before the log");
  return value;
}

void MegatronArguments::fail(const std::string& name, const std::string& problem,
                             const std::string& remedy) const {
  throw InputError(fmt::format("{}: arguments: {}: {}", path_, name, problem), remedy);
}

bool MegatronArguments::has_experts() const { return count("num_experts") > 1; }

bool MegatronArguments::is_hybrid() const {
  return is_on("is_hybrid_model") || !word("hybrid_layer_pattern").empty() ||
         !word("hybrid_override_pattern").empty();
}

std::optional<std::int64_t> MegatronArguments::kv_heads() const {
  if (is_on("group_query_attention")) return count("num_query_groups");
  const std::optional<std::int64_t> of_deepspeed = count("num_key_value_heads");
  return of_deepspeed ? of_deepspeed : count("num_attention_heads");
}

std::string MegatronArguments::dtype() const {
  if (!word("fp4").empty()) return "nvfp4";
  if (!word("fp8").empty()) return word("fp8_recipe") == "mxfp8" ? "mxfp8" : "fp8";
  if (is_on("bf16")) return "bf16";
  return is_on("fp16") ? "fp16" : "fp32";
}

std::string MegatronArguments::recompute() const {
  if (is_on("checkpoint_activations") || !word("activations_checkpoint_method").empty())
    return "full";
  const std::string granularity = word("recompute_granularity");
  return granularity.empty() ? "none" : granularity;
}

std::int64_t MegatronArguments::zero() const {
  if (is_on("deepspeed")) return count("zero_stage").value_or(0);
  if (is_on("use_torch_fsdp2")) return 3;
  if (is_on("use_megatron_fsdp") || is_on("use_custom_fsdp")) {
    const std::string strategy = word("data_parallel_sharding_strategy");
    if (strategy == "optim_grads_params") return 3;
    if (strategy == "optim_grads") return 2;
  }
  return is_on("use_distributed_optimizer") ? 1 : 0;
}

std::int64_t MegatronArguments::zero_group() const {
  const double replicas =
      number("data_parallel_size").value_or(1) * number("context_parallel_size").value_or(1);
  const double copies = std::max(1.0, number("num_distributed_optimizer_instances").value_or(1));
  constexpr double kMostReplicas = 1e12;
  return std::llround(std::min(replicas / copies, kMostReplicas));
}

std::map<std::string, std::string> MegatronArguments::settings() const {
  std::map<std::string, std::string> all;
  const auto set = [&](const char* key, bool is_set) { all[key] = is_set ? "true" : "false"; };
  const std::string backend = word("attention_backend");
  const bool is_fused = word("transformer_impl") == "transformer_engine" &&
                        !backend.ends_with("unfused") && !backend.ends_with("local");
  set("flash_attention", is_fused || is_on("use_flash_attn") || is_on("use_flash_attn_v2"));
  if (is_on("deepspeed")) return all;
  if (is_on("bf16"))
    all["grad_dtype"] = is_on("accumulate_allreduce_grads_in_fp32") ? "fp32" : "bf16";
  set("fused_cross_entropy", is_on("cross_entropy_loss_fusion"));
  const std::string graphs = word("cuda_graph_impl");
  set("cuda_graphs", (!graphs.empty() && graphs != "none") || is_on("enable_cuda_graph") ||
                         is_on("external_cuda_graph"));
  set("tp_overlap", is_on("tp_comm_overlap"));
  if (count("virtual_pipeline_model_parallel_size") > 1)
    set("pipeline_overlap", is_on("overlap_p2p_comm"));
  if (!word("fp8").empty()) set("fp8_weights", is_on("fp8_param_gather"));
  if (dtype() == "fp8") all["fp8_recipe"] = has("fp8_recipe") ? word("fp8_recipe") : "delayed";
  if (!has_experts()) return all;
  all["moe_dispatcher"] = megatron_dispatcher(*this);
  set("fused_permutation", is_on("moe_permute_fusion"));
  set("expert_overlap", is_on("overlap_moe_expert_parallel_comm"));
  return all;
}

void state_megatron_job(TrainingRecord& log) {
  const MegatronArguments arguments(log);
  state_megatron_model(arguments, log);
  for (const auto& [fact, name] :
       {std::pair{JobFact::Gpus, "world_size"}, std::pair{JobFact::SeqLen, "seq_length"},
        std::pair{JobFact::GlobalBatch, "global_batch_size"},
        std::pair{JobFact::MicroBatch, "micro_batch_size"},
        std::pair{JobFact::Dp, "data_parallel_size"},
        std::pair{JobFact::Tp, "tensor_model_parallel_size"},
        std::pair{JobFact::Pp, "pipeline_model_parallel_size"},
        std::pair{JobFact::Cp, "context_parallel_size"}})
    state_argument(log, fact, arguments.count(name));
  // The arguments are sorted. If this one is missing, the block was cut off, and what it lacks may
  // not have been off.
  if (!arguments.has("world_size")) return;
  state_argument(log, JobFact::VirtualStages,
                 arguments.count("virtual_pipeline_model_parallel_size").value_or(1));
  state_argument(log, JobFact::Zero, arguments.zero());
  if (arguments.zero() > 0) state_argument(log, JobFact::ZeroGroup, arguments.zero_group());
  log.state(JobFact::Dtype, {arguments.dtype()});
  log.state(JobFact::Recompute, {shortened(arguments.recompute(), 20)});
  log.state(JobFact::SequenceParallel, {arguments.is_on("sequence_parallel") ? "on" : "off"});
  log.settings = arguments.settings();
  log.targets = {arguments.is_on("deepspeed") ? "deepspeed" : "megatron"};
}

}  // namespace tp_plan
