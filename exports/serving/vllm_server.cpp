#include <fmt/format.h>

#include <algorithm>

#include "exports/serving/engine_launcher.hpp"
#include "exports/vllm_flags.hpp"
#include "exports/vllm_formats.hpp"
#include "planner/paged_cache.hpp"
#include "planner/serving/engine.hpp"

namespace tp_plan {
namespace {

void add_vllm_scheduler(const ServerRequest& request, Script& script) {
  const EngineLimits& limits = request.limits;
  // vLLM refuses more sequences than tokens, though the budget would keep them out anyway.
  const std::int64_t sequences = std::min<std::int64_t>(limits.sequences, limits.batched_tokens);
  Flags& flags = script.flags;
  flags.add("--max-model-len", request.longest_request);
  flags.add("--max-num-seqs", sequences);
  flags.add("--max-num-batched-tokens", limits.batched_tokens);
  flags.add("--enable-chunked-prefill");
  flags.add("--async-scheduling");
  flags.add(request.reuses_prefixes ? "--enable-prefix-caching" : "--no-enable-prefix-caching");
  flags.add("--compilation-config",
            fmt::format(R"({{"max_decode_cudagraph_capture_requests": {}}})", sequences));
  flags.add("--gpu-memory-utilization", limits.memory_share);
  flags.add_if(vllm_release(request.plan.target).has_value(), "--block-size",
               vllm_page_tokens(request.plan.target));
}

void add_vllm_connector(const ServerRequest& request, Script& script) {
  script.flags.add("--kv-transfer-config",
                   fmt::format(R"({{"kv_connector": "NixlConnector", "kv_role": "{}"}})",
                               request.role == PoolRole::Prefill ? "kv_producer" : "kv_consumer"));
  // Each rank of data-parallel attention takes the next port.
  script.prologue +=
      "export VLLM_NIXL_SIDE_CHANNEL_HOST=$host VLLM_NIXL_SIDE_CHANNEL_PORT=$((5600 + first))\n";
  if (keeps_states(request.plan.graph)) script.environment["VLLM_SSM_CONV_STATE_LAYOUT"] = "DS";
  script.installs.emplace_back(request.plan.cluster.device.is_amd() ? "NIXL built for ROCm"
                                                                    : "nixl");
}

Script vllm_server(const ServerRequest& request) {
  const Plan& plan = request.plan;
  const Export own{plan, request.model, {}, {}};
  Script script{.paragraphs = {}, .program = R"(vllm serve "$model")"};
  add_vllm_server(own, plan.layout.dp, script);
  Flags& flags = script.flags;
  add_vllm_scheduler(request, script);
  if (request.role != PoolRole::Both) add_vllm_connector(request, script);
  if (request.speculation.draft_tokens > 0) {
    flags.add("--speculative-config.method", request.has_own_drafts() ? "mtp" : "eagle3");
    flags.add("--speculative-config.num_speculative_tokens", request.speculation.draft_tokens);
    if (!request.has_own_drafts())
      script.tail = fmt::format("--speculative-config.model {} \\\n  ", kDraftModel);
  }
  if (request.nodes > 1) {
    flags.add("--nnodes", request.nodes);
    script.tail +=
        "--node-rank \"$rank\" --master-addr \"$head\" $([ \"$rank\" = 0 ] || echo --headless) "
        "\\\n  ";
  }
  return script;
}

Script vllm_router(const std::vector<ServerAddress>& servers) {
  Script script{.paragraphs = {}, .program = "vllm-router", .installs = {"vllm-router 0.1.17"}};
  script.flags.add("--policy", "round_robin");
  script.flags.add("--worker-startup-timeout-secs", kStartSeconds);
  script.flags.add("--worker-startup-check-interval", 5);
  script.flags.add_if(has_prefill_pool(servers), "--vllm-pd-disaggregation");
  script.tail = router_urls(servers, 0) + R"(--host "$host" --port "$port")";
  return script;
}

bool vllm_needs_other_checkpoint(const Plan& plan, const ModelFacts& model) {
  return needs_other_checkpoint({plan, model, {}, {}});
}

}  // namespace

EngineLauncher vllm_launcher() { return {vllm_needs_other_checkpoint, vllm_server, vllm_router}; }

}  // namespace tp_plan
