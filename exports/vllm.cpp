#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/arithmetic.hpp"
#include "exports/exporters.hpp"
#include "exports/serving/engine_workload.hpp"
#include "exports/shell.hpp"
#include "exports/vllm_families.hpp"
#include "exports/vllm_flags.hpp"
#include "exports/vllm_formats.hpp"
#include "exports/vllm_limits.hpp"
#include "io/plain_text.hpp"
#include "planner/serving/token_exchange.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

constexpr std::array<std::int64_t, 9> kLoraRanks = {1, 8, 16, 32, 64, 128, 256, 320, 512};
constexpr int kFirstPort = 8000;

void check_vllm_workload(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  check_vllm_family(request);
  check_vllm_formats(request);
  if (model.adapters && model.adapters->rank > kLoraRanks.back())
    throw Obstacle(fmt::format("adapters have a rank above {}", kLoraRanks.back()));
  check_engine_workload(request);
}

void add_limits(const Export& request, Script& script) {
  const Plan& plan = request.plan;
  const ServerLimits limits = server_limits(request);
  Flags& flags = script.flags;
  flags.add("--max-model-len", limits.longest_request);
  flags.add("--max-num-seqs", limits.sequences);
  flags.add("--max-num-batched-tokens",
            std::max(prompt_chunk_tokens(plan.cluster.device), limits.sequences));
  if (limits.memory_share) flags.add("--gpu-memory-utilization", *limits.memory_share);
  if (request.model.spec.convolution.taps == 0) return;
  flags.add("--no-enable-prefix-caching");
  script.paragraphs.emplace_back(
      "The plan has room for one recurrent state for each sequence. --enable-prefix-caching "
      "takes up to three, so fewer sequences may then run at once.");
}

std::vector<std::string> vllm_installs(const Plan& plan) {
  if (plan.cluster.device.is_amd()) return {"vllm 0.35 built for ROCm, with AITER"};
  std::vector<std::string> installs = {
      is_volta(plan.cluster.device)
          ? "vllm 0.35, built from source with CUDA 12, as its wheels leave out Volta"
          : "vllm 0.35"};
  if (frozen_quantisation(plan.graph) == "bitsandbytes")
    installs.emplace_back("vllm-bnb-plugin and bitsandbytes");
  return installs;
}

/// The backend is always named, as vLLM's own choice depends on the GPU.
void add_vllm_exchange(const Plan& plan, Script& script) {
  const bool gathers = token_exchange(plan) == TokenExchange::Gather;
  script.flags.add("--enable-expert-parallel");
  script.flags.add("--all2all-backend", gathers ? "allgather_reducescatter" : "deepep_v2");
  if (gathers) return;
  script.installs.emplace_back("DeepEP 2, built against NCCL 2.30.4 or later");
  // It would otherwise insist on a network that it does not use.
  if (experts_share_nvlink(plan)) script.environment["EP_DISABLE_GIN"] = "1";
}

/// The replicas that one server holds. Those that share experts must stay together. Others are
/// joined only within a node, so that none depends on another node; and never if they have experts,
/// which a server would spread over them.
int joined_replicas(const Plan& plan) {
  const Layout& layout = plan.layout;
  const int replica = layout.tp() * layout.pp;
  if (plan.graph.has_experts()) return server_size(plan.graph, layout) / replica;
  const Hosts all(plan.cluster, layout.devices());
  return all.last_gpus == all.gpus ? std::max(1, all.gpus / replica) : 1;
}

void add_servers(int servers, const Hosts& own, const Hosts& all, bool is_amd, Script& script) {
  std::string how = "Start it once on each node.";
  if (own.count > 1) {
    how = fmt::format("Each takes {} nodes of its own.", own.count);
  } else if (own.gpus < all.gpus) {
    how = fmt::format(
        "Start each with SERVER set to its place on its node, from 0 to {}, which chooses its GPUs "
        "and its port.",
        (all.gpus / own.gpus) - 1);
    script.prologue = fmt::format(
        "first=$((${{SERVER:-0}} * {0} + 1))\n"
        "{2}=$(cut -d, -f \"$first-$((first + {0} - 1))\" "
        "<<<\"${{{2}:-$(seq -s, 0 {1})}}\")\n"
        "export {2}\n",
        own.gpus, all.gpus - 1, is_amd ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
    // vLLM stops if the two variables differ, and a scheduler may have set either.
    if (is_amd) script.prologue += "unset CUDA_VISIBLE_DEVICES\n";
    script.tail = fmt::format("--port $(({} + ${{SERVER:-0}})) ", kFirstPort);
  }
  script.paragraphs.push_back(
      fmt::format("This is one of {} servers, over which a load balancer spreads the requests. {}",
                  servers, how));
}

Launch vllm_launch(const Export& request) {
  const Layout& layout = request.plan.layout;
  const Cluster& cluster = request.plan.cluster;
  const int servers = layout.dp / joined_replicas(request.plan);
  const Hosts hosts(cluster, layout.devices() / servers);
  const std::string& model = request.model.location;
  Script script{
      .paragraphs = request.heading,
      .program = "vllm serve " + shell_word(model.starts_with('-') ? "./" + model : model)};
  script.environment = hosts.environment;
  std::string checkpoint = "Put your own checkpoint's name or folder after `serve`.";
  if (needs_other_checkpoint(request)) {
    const std::string_view format = name_of(request.plan.workload.precision());
    script.program =
        fmt::format(R"(vllm serve "${{MODEL:?set it to a checkpoint in {}}}")", format);
    checkpoint = fmt::format(
        "Set MODEL to a checkpoint of {} whose layers are all in {}, since vLLM cannot convert it "
        "as it loads. If that checkpoint leaves some matrices wider, plan from its own config.",
        model, format);
  }
  script.paragraphs.push_back(fmt::format(
      "{} The times hold for the planned lengths, at a batch of up to {} on each replica. It "
      "admits as many sequences as fit{}. {}",
      checkpoint, request.plan.replica_batch(),
      request.plan.max_token_s ? " and keep the plan's limit on TPOT" : ", which then take longer",
      hosts.instructions()));
  if (servers > 1)
    add_servers(servers, hosts, Hosts(cluster, layout.devices()), cluster.device.is_amd(), script);
  add_vllm_server(request, layout.dp / servers, script);
  add_limits(request, script);
  if (hosts.count > 1) {
    script.flags.add("--nnodes", hosts.count);
    script.tail =
        fmt::format("--node-rank {0} --master-addr {1} \\\n  $([ {0} = 0 ] || echo --headless) ",
                    kNodeRank, kMasterAddress);
  }
  Launch launch = script_launch(script, request.file);
  launch.slurm = slurm_script(launch.command, cluster, hosts, servers);
  return launch;
}

}  // namespace

void add_vllm_server(const Export& request, int dp, Script& script) {
  const Plan& plan = request.plan;
  const Layout& layout = plan.layout;
  script.installs = vllm_installs(plan);
  // Without AMD's own kernels, some formats are only emulated.
  if (plan.cluster.device.is_amd()) script.environment["VLLM_ROCM_USE_AITER"] = "1";
  Flags& flags = script.flags;
  flags.add("--tensor-parallel-size", layout.tp());
  flags.add("--pipeline-parallel-size", layout.pp);
  if (layout.pp > 1)
    script.environment["VLLM_PP_LAYER_PARTITION"] = stage_layers_text(plan, request.model);
  flags.add("--data-parallel-size", dp);
  if (layout.ep > 1) add_vllm_exchange(plan, script);
  add_vllm_formats(request, flags);
  add_vllm_family(request, script);
  flags.add_if(request.model.is_multimodal, "--language-model-only");
  if (!request.model.adapters) return;
  flags.add("--enable-lora");
  flags.add("--max-lora-rank", *std::ranges::lower_bound(kLoraRanks, request.model.adapters->rank));
}

Exporter vllm_exporter() { return {"vllm", "serve.sh", check_vllm_workload, vllm_launch}; }

}  // namespace tp_plan
