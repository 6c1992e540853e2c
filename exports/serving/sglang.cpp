#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "exports/serving/engine_launcher.hpp"
#include "exports/serving/engine_workload.hpp"
#include "exports/serving/export_serving.hpp"
#include "planner/paged_cache.hpp"
#include "planner/serving/token_exchange.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

constexpr int kBootstrapPort = 18998;
/// It would run these through transformers' modules, which is not what is priced.
constexpr std::array<std::string_view, 6> kTypesNotInSglang = {"gpt_neox", "bloom",    "falcon",
                                                               "mpt",      "nemotron", "smollm3"};

void check_sglang_workload(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const DeviceSpec& device = request.cluster.device;
  if (std::ranges::count(kTypesNotInSglang, model.type) > 0)
    throw Obstacle(fmt::format("it has no model of the family {}", model.type));
  check_fused_kernels(request);
  check_cache_dtype(request);
  if ((model.spec.compressed || (model.spec.latent && model.spec.indexer)) &&
      device.architecture != Architecture::Unstated && device.architecture < Architecture::Hopper)
    throw Obstacle(fmt::format(
        "its kernels for DeepSeek's sparse attention need Hopper or later, and the GPU is a {}",
        device.name));
  const std::string method = frozen_quantisation(request.graph);
  if (!method.empty() && imposed_dtype(request.graph, request.workload) &&
      !replaces_checkpoint(request.graph, request.workload))
    throw Obstacle(fmt::format("it keeps the formats of a checkpoint that {} has quantised, and "
                               "none of them is fp8",
                               method),
                   {.dtype = DType::Bf16});
  check_engine_workload(request);
}

/// As it loads, SGLang converts all of a 16-bit model's layers only to fp8 and to MXFP8.
bool sglang_needs_other_checkpoint(const Plan& plan, const ModelFacts& model) {
  return replaces_checkpoint(plan.graph, plan.workload) &&
         (model.is_quantised || plan.workload.precision() != DType::Mxfp8);
}

/// SGLang's tp counts all ranks of a stage, and so do its limits.
void add_sglang_degrees(const ServerRequest& request, Script& script) {
  const Layout& layout = request.plan.layout;
  Flags& flags = script.flags;
  flags.add("--tp-size", layout.stage_size());
  flags.add("--pp-size", layout.pp);
  if (layout.pp > 1)
    script.environment["SGLANG_PP_LAYER_PARTITION"] =
        stage_layers_text(request.plan, request.model);
  flags.add_if(layout.ep > 1, "--ep-size", layout.ep);
  if (layout.dp == 1) return;
  flags.add("--attn-dp-size", layout.dp);
  flags.add("--enable-dp-lm-head");
  flags.add_if(layout.tp() == 1, "--moe-dense-tp-size", 1);
}

void add_sglang_exchange(const ServerRequest& request, Script& script) {
  const Plan& plan = request.plan;
  const TokenExchange exchange = token_exchange(plan);
  Flags& flags = script.flags;
  flags.add("--moe-a2a-backend", exchange == TokenExchange::Gather ? "none" : "deepep");
  if (exchange == TokenExchange::Gather) return;
  const char* mode = request.role == PoolRole::Prefill ? "normal" : "auto";
  if (request.role == PoolRole::Decode || exchange == TokenExchange::DeepEpLowLatency)
    mode = "low_latency";
  flags.add("--deepep-mode", mode);
  const std::optional<DType> format = batched_expert_format(plan);
  flags.add("--moe-runner-backend", format == DType::Nvfp4 ? "flashinfer_cutedsl" : "deep_gemm");
  flags.add_if(format == DType::Bf16, "--deepep-dispatcher-output-dtype", "bf16");
  script.environment["SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"] =
      std::to_string(low_latency_tokens(plan, request.limits, request.speculation));
  script.installs.emplace_back("sgl-deep-ep, which comes with sglang");
  if (!experts_share_nvlink(plan)) script.installs.emplace_back(kIbgdaDriver);
}

void add_sglang_formats(const ServerRequest& request, Flags& flags) {
  const Workload& workload = request.plan.workload;
  flags.add("--dtype", torch_dtype(workload.dtype));
  flags.add_if(workload.quantised && !request.model.is_quantised &&
                   !sglang_needs_other_checkpoint(request.plan, request.model),
               "--quantization", name_of(workload.precision()));
  // With "auto", it would follow the checkpoint or the family. It has no name for fp16.
  const DType cache = inference_of(workload).kv_dtype;
  const std::string_view word = cache == DType::Fp8 ? "fp8_e4m3" : name_of(cache);
  flags.add("--kv-cache-dtype", is_quantised(cache) || cache == DType::Bf16 ? word : "auto");
  flags.add_if(request.model.spec.recurrent.has_value(), "--mamba-ssm-dtype", "float32");
  if (!request.model.adapters) return;
  flags.add("--enable-lora");
  flags.add("--max-lora-rank", request.model.adapters->rank);
  flags.add("--lora-target-modules", "all");
}

void add_sglang_drafts(const ServerRequest& request, Script& script) {
  const int drafts = request.speculation.draft_tokens;
  Flags& flags = script.flags;
  flags.add("--speculative-algorithm", request.has_own_drafts() ? "EAGLE" : "EAGLE3");
  flags.add("--speculative-num-steps", drafts);
  flags.add("--speculative-eagle-topk", 1);
  flags.add("--speculative-num-draft-tokens", drafts + 1);
  if (!request.has_own_drafts())
    script.tail += fmt::format("--speculative-draft-model-path {} \\\n  ", kDraftModel);
}

Script sglang_server(const ServerRequest& request) {
  const Plan& plan = request.plan;
  const EngineLimits& limits = request.limits;
  const std::int64_t ranks = plan.layout.dp;
  Script script{.paragraphs = {}, .program = R"(sglang serve --model-path "$model")"};
  script.installs = {plan.cluster.device.is_amd() ? "sglang 1.0 built for ROCm, with AITER"
                                                  : "sglang 1.0"};
  if (plan.cluster.device.is_amd())
    script.environment = {{"SGLANG_USE_AITER", "1"},
                          {"SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION", "1"}};
  add_sglang_degrees(request, script);
  if (plan.graph.has_experts()) add_sglang_exchange(request, script);
  Flags& flags = script.flags;
  add_sglang_formats(request, flags);
  flags.add("--context-length", request.longest_request);
  flags.add("--max-running-requests", limits.sequences * ranks);
  flags.add("--chunked-prefill-size", limits.batched_tokens * ranks);
  flags.add("--cuda-graph-max-bs-decode", limits.sequences);
  flags.add("--mem-fraction-static", limits.memory_share);
  flags.add_if(!request.reuses_prefixes, "--disable-radix-cache");
  flags.add_if(keeps_states(plan.graph) && !request.reuses_prefixes, "--max-mamba-cache-size",
               limits.sequences * ranks);
  if (request.speculation.draft_tokens > 0) add_sglang_drafts(request, script);
  if (request.role != PoolRole::Both) {
    flags.add("--disaggregation-mode", request.role == PoolRole::Prefill ? "prefill" : "decode");
    flags.add("--disaggregation-transfer-backend", "mooncake");
    script.installs.emplace_back("mooncake-transfer-engine");
  }
  if (request.role == PoolRole::Prefill)
    script.tail +=
        fmt::format("--disaggregation-bootstrap-port $(({} + first)) \\\n  ", kBootstrapPort);
  if (request.nodes > 1) {
    flags.add("--nnodes", request.nodes);
    script.tail += "--node-rank \"$rank\" --dist-init-addr \"$head:29500\" \\\n  ";
  }
  return script;
}

Script sglang_router(const std::vector<ServerAddress>& servers) {
  Script script{.paragraphs = {},
                .program = "python3 -m sglang_router.launch_router",
                .installs = {"sglang-router 0.3.2"}};
  script.flags.add("--policy", "round_robin");
  script.flags.add("--worker-startup-timeout-secs", kStartSeconds);
  script.flags.add("--worker-startup-check-interval", 5);
  script.flags.add_if(has_prefill_pool(servers), "--pd-disaggregation");
  script.tail = router_urls(servers, kBootstrapPort) +
                R"(--prometheus-host "$host" --host "$host" --port "$port")";
  return script;
}

}  // namespace

EngineLauncher sglang_launcher() {
  return {sglang_needs_other_checkpoint, sglang_server, sglang_router};
}

Exporter sglang_exporter() { return {"sglang", "serve.sh", check_sglang_workload, batch_launch}; }

}  // namespace tp_plan
