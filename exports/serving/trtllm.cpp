#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "exports/serving/engine_launcher.hpp"
#include "exports/serving/engine_workload.hpp"
#include "exports/serving/export_serving.hpp"
#include "io/plain_text.hpp"
#include "planner/serving/token_exchange.hpp"
#include "planner/target_rules.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// The families that its PyTorch backend lists as supported.
constexpr std::array<std::string_view, 27> kTypesInTrtllm = {
    "llama",         "mistral",       "mixtral",
    "qwen2",         "qwen3",         "qwen3_moe",
    "qwen2_vl_text", "nemotron",      "phi3",
    "gemma3_text",   "gemma4_text",   "llama4_text",
    "deepseek_v3",   "deepseek_v32",  "deepseek_v4",
    "gpt_oss",       "qwen3_vl_text", "qwen3_vl_moe_text",
    "glm4_moe",      "glm_moe_dsa",   "minimax_m3_vl_text",
    "step3p5",       "qwen3_next",    "qwen3_5_moe_text",
    "qwen3_5_text",  "kimi_linear",   "nemotron_h"};
constexpr std::array<std::string_view, 4> kTrtllmCheckpoints = {"fp8", "modelopt", "mxfp4",
                                                                "compressed-tensors"};

void check_trtllm_family(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const DeviceSpec& device = request.cluster.device;
  if (std::ranges::count(kTypesInTrtllm, model.type) == 0)
    throw Obstacle(fmt::format("its PyTorch backend has no model of the family {}", model.type));
  if (model.adapters)
    throw Obstacle("its launch takes no adapters; merge them into the checkpoint");
  if (device.architecture == Architecture::Unstated) return;
  if ((model.spec.compressed || model.type == "kimi_linear") &&
      device.architecture != Architecture::Blackwell)
    throw Obstacle(fmt::format("it runs {} only on the B200's family", model.type));
  if (model.spec.latent && device.architecture < Architecture::Hopper)
    throw Obstacle("its chunked prefill of latent attention needs Hopper or later");
}

void check_trtllm_workload(const ExportWorkload& request) {
  check_trtllm_family(request);
  check_fused_kernels(request);
  check_cache_dtype(request);
  const DeviceSpec& device = request.cluster.device;
  if (inference_of(request.workload).kv_dtype == DType::Fp8 && device.kind == DeviceKind::Gpu &&
      !device.computes_in(DType::Fp8))
    throw Obstacle(fmt::format("no attention kernel for a {} reads a KV cache in fp8", device.name),
                   {.kv_dtype = request.workload.dtype});
  const std::string method = frozen_quantisation(request.graph);
  if (!method.empty() && !replaces_checkpoint(request.graph, request.workload) &&
      std::ranges::count(kTrtllmCheckpoints, method) == 0)
    throw Obstacle(fmt::format("it loads no checkpoint that {} has quantised", method));
  check_engine_workload(request);
}

/// It quantises nothing as it loads.
bool trtllm_needs_other_checkpoint(const Plan& plan, const ModelFacts& /*model*/) {
  return imposed_dtype(plan.graph, plan.workload).has_value();
}

/// Its value of TRTLLM_FORCE_COMM_METHOD. Left to itself, it takes the first method that starts.
std::string_view trtllm_method(const ServerRequest& request) {
  const TokenExchange exchange = token_exchange(request.plan);
  if (exchange == TokenExchange::Gather) return "ALLGATHER";
  if (exchange == TokenExchange::OneSided) return "NVLINK_ONE_SIDED";
  return request.role == PoolRole::Prefill ? "DEEPEP" : "DEEPEPLOWLATENCY";
}

/// The low-latency buffers are made for the whole budget, of which a decoding pool uses only a
/// part.
std::int64_t trtllm_budget(const ServerRequest& request) {
  const std::int64_t budget = request.limits.batched_tokens;
  if (trtllm_method(request) != "DEEPEPLOWLATENCY") return budget;
  return std::min(budget, low_latency_tokens(request.plan, request.limits, request.speculation));
}

/// The options that have no flag, as shell words for the lines of a YAML file.
std::vector<std::string> trtllm_options(const ServerRequest& request) {
  const Plan& plan = request.plan;
  const DType cache = inference_of(plan.workload).kv_dtype;
  std::vector<std::string> lines = {
      fmt::format("dtype: {}", torch_dtype(plan.workload.dtype)), "enable_chunked_prefill: true",
      fmt::format("enable_attention_dp: {}", plan.layout.dp > 1),
      // A prefill server would otherwise hand over each cache one iteration late.
      fmt::format("disable_overlap_scheduler: {}", request.role == PoolRole::Prefill),
      "scheduler_config:", "  capacity_scheduler_policy: GUARANTEED_NO_EVICT",
      "kv_cache_config:", fmt::format("  dtype: {}", is_quantised(cache) ? name_of(cache) : "auto"),
      fmt::format("  free_gpu_memory_fraction: {}", request.limits.memory_share),
      fmt::format("  enable_block_reuse: {}", request.reuses_prefixes)};
  if (request.model.spec.recurrent) lines.emplace_back("  mamba_ssm_cache_dtype: float32");
  if (trtllm_method(request) == "DEEPEP") {
    lines.emplace_back("cuda_graph_config: null");
  } else {
    lines.insert(lines.end(), {"cuda_graph_config:", "  enable_padding: true",
                               fmt::format("  max_batch_size: {}", request.limits.sequences)});
  }
  if (plan.layout.pp > 1)
    lines.push_back(fmt::format("pp_partition: [{}]", stage_layers_text(plan, request.model)));
  if (request.role != PoolRole::Both)
    lines.insert(lines.end(), {"cache_transceiver_config:", "  backend: DEFAULT"});
  const int drafts = request.speculation.draft_tokens;
  if (drafts > 0)
    lines.insert(lines.end(), {"speculative_config:", fmt::format("  max_draft_len: {}", drafts)});
  if (drafts > 0 && request.has_own_drafts())
    lines.insert(lines.end(),
                 {"  decoding_type: MTP", fmt::format("  num_nextn_predict_layers: {}", drafts)});
  const bool has_head = drafts > 0 && !request.has_own_drafts();
  if (has_head) lines.insert(lines.end(), {"  decoding_type: Eagle3", "  speculative_model: |-"});
  for (std::string& line : lines) line = shell_word(line);
  if (has_head) lines.push_back(fmt::format("'    '{}", kDraftModel));
  return lines;
}

/// Its ranks are MPI processes, which the server's first node starts on all of its nodes.
void add_trtllm_ranks(const ServerRequest& request, Script& script) {
  const int ranks = request.plan.layout.devices();
  // Unlike srun, mpirun gives other nodes only the variables that it is told to.
  std::string passed;
  for (const auto& [name, value] : script.environment) passed += fmt::format("-x {} ", name);
  script.prologue += fmt::format(
      "[ \"$rank\" = 0 ] || return 0\n"
      "own=$(IFS=,; echo \"${{nodes[*]:node:{0}}}\")\n"
      "spawn=(mpirun {3}-n {1} -H \"${{own//,/:{2},}}:{2}\")\n"
      "[ -z \"${{SLURM_JOB_ID:-}}\" ] ||\n"
      "  spawn=(srun --overlap --mpi=pmix -N {0} -n {1} --ntasks-per-node={2} -w \"$own\")\n",
      request.nodes, ranks, ranks / request.nodes, passed);
  script.program = R"("${spawn[@]}" trtllm-llmapi-launch )" + script.program;
  script.flags.add("--gpus_per_node", ranks / request.nodes);
  script.paragraphs.emplace_back(
      "A server of several nodes starts its ranks with srun under Slurm, and otherwise with "
      "mpirun, "
      "which must be able to log in to those nodes.");
}

Script trtllm_server(const ServerRequest& request) {
  const Layout& layout = request.plan.layout;
  Script script{.paragraphs = {},
                .program = R"(trtllm-serve "$model")",
                .tail = "--extra_llm_api_options \"$work/$port.yaml\" \\\n  ",
                .prologue = file_writer("$port.yaml", trtllm_options(request)),
                .installs = {"tensorrt_llm 1.3 or later"}};
  Flags& flags = script.flags;
  flags.add("--backend", "pytorch");
  flags.add("--tp_size", layout.stage_size());
  flags.add("--pp_size", layout.pp);
  flags.add_if(request.plan.graph.has_experts(), "--ep_size", layout.ep);
  flags.add("--max_seq_len", request.longest_request);
  flags.add("--max_batch_size", request.limits.sequences);
  flags.add("--max_num_tokens", trtllm_budget(request));
  if (layout.dp > 1) script.environment["TRTLLM_FORCE_COMM_METHOD"] = trtllm_method(request);
  if (trtllm_method(request).starts_with("DEEPEP")) script.installs.emplace_back(kIbgdaDriver);
  if (request.nodes > 1) add_trtllm_ranks(request, script);
  return script;
}

/// Its own router serves only separate pools.
Script nginx_router(const std::vector<ServerAddress>& servers) {
  std::vector<std::string> lines = {"'daemon off;'",
                                    "'pid nginx.pid;'",
                                    "'worker_rlimit_nofile 65536;'",
                                    "'events { worker_connections 32768; }'",
                                    "'http {'",
                                    "'  access_log off;'",
                                    "'  client_max_body_size 0;'"};
  for (const char* kind : {"client_body", "proxy", "fastcgi", "uwsgi", "scgi"})
    lines.push_back(fmt::format("'  {0}_temp_path {0};'", kind));
  lines.emplace_back("'  upstream servers {'");
  for (const ServerAddress& server : servers)
    lines.push_back(fmt::format("\"    server {};\"", server.address));
  lines.insert(lines.end(),
               {"'  }'", "'  server {'", "\"    listen $host:$port;\"", "'    location / {'",
                "'      proxy_pass http://servers;'", "'      proxy_http_version 1.1;'",
                "'      proxy_buffering off;'", "'      proxy_request_buffering off;'",
                "'      proxy_read_timeout 1h;'", "'    }'", "'  }'", "'}'"});
  return {.paragraphs = {},
          .program = "nginx",
          .tail = R"(-e stderr -p "$work" -c nginx.conf)",
          .prologue = file_writer("nginx.conf", lines),
          .installs = {"nginx 1.20 or later"}};
}

Script trtllm_router(const std::vector<ServerAddress>& servers) {
  if (!has_prefill_pool(servers)) return nginx_router(servers);
  std::vector<std::string> lines = {"\"hostname: $host\"", "\"port: $port\"", "'backend: pytorch'"};
  for (const bool of_prefill_pool : {true, false}) {
    std::vector<std::string> urls;
    for (const ServerAddress& server : servers) {
      if (server.place.of_prefill_pool == of_prefill_pool)
        urls.push_back(fmt::format("\"    - {}\"", server.address));
    }
    lines.insert(lines.end(), {of_prefill_pool ? "context_servers:" : "generation_servers:",
                               fmt::format("'  num_instances: {}'", urls.size()), "'  urls:'"});
    lines.insert(lines.end(), urls.begin(), urls.end());
  }
  Script script{.paragraphs = {},
                .program = "trtllm-serve disaggregated",
                .tail = R"(--config_file "$work/router.yaml")",
                .prologue = file_writer("router.yaml", lines)};
  script.flags.add("--server_start_timeout", kStartSeconds);
  script.flags.add("--request_timeout", kStartSeconds);
  return script;
}

}  // namespace

EngineLauncher trtllm_launcher() {
  return {trtllm_needs_other_checkpoint, trtllm_server, trtllm_router};
}

Exporter trtllm_exporter() { return {"trtllm", "serve.sh", check_trtllm_workload, batch_launch}; }

}  // namespace tp_plan
