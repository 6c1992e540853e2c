#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/plain_text.hpp"
#include "exports/exporters.hpp"
#include "exports/plan_facts.hpp"
#include "exports/shell.hpp"

namespace tp_plan {
namespace {

constexpr std::array<std::int64_t, 9> kLoraRanks = {1, 8, 16, 32, 64, 128, 256, 320, 512};
// Shares of a GPU's memory.
constexpr double kLeastUtilisation = 0.9;
constexpr double kMostUtilisation = 0.98;

void check_vllm_job(const ModelFacts& model, const Workload& workload) {
  const DType cache = inference_of(workload).kv_dtype;
  if (cache != DType::Fp8 && cache != workload.dtype)
    throw Obstacle(
        fmt::format("the KV cache is in {}, which is neither fp8 nor the dtype", name_of(cache)),
        {"--kv-dtype", std::string(name_of(workload.dtype))});
  if (model.adapters && model.adapters->rank > kLoraRanks.back())
    throw Obstacle(fmt::format("adapters have a rank above {}", kLoraRanks.back()));
  if (workload.expert_capacity) throw Obstacle("experts drop tokens past a capacity");
}

const char* torch_dtype(DType dtype) {
  if (dtype == DType::Fp32) return "float32";
  return dtype == DType::Fp16 ? "float16" : "bfloat16";
}

/// vLLM fills this share with its cache, and counts neither its context nor NCCL's buffers.
double memory_utilisation(const Export& job) {
  return std::clamp(std::ceil(100 * job.reserved_share) / 100, kLeastUtilisation, kMostUtilisation);
}

void add_limits(const Export& job, Script& script) {
  const Plan& plan = job.plan;
  const Workload& workload = plan.workload;
  const Inference& inference = inference_of(workload);
  const std::int64_t longest = inference.input_len + inference.output_len;
  Flags& flags = script.flags;
  flags.add("--dtype", torch_dtype(workload.dtype));
  flags.add_if(workload.fp8 && !job.model.is_quantised, "--quantization", "fp8");
  flags.add("--kv-cache-dtype", inference.kv_dtype == DType::Fp8 ? "fp8" : "auto");
  // Its default is the model's whole context, for which the plan may have left no room.
  flags.add("--max-model-len", longest);
  if (job.model.spec.max_positions > 0 && longest > job.model.spec.max_positions)
    script.environment["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1";
  flags.add("--max-num-seqs", plan.replica_batch());
  flags.add("--max-num-batched-tokens",
            std::max<std::int64_t>(plan.layout.prefill_batch * inference.input_len,
                                   plan.replica_batch()));
  flags.add("--gpu-memory-utilization", memory_utilisation(job));
  flags.add_if(job.model.is_multimodal, "--language-model-only");
  if (!job.model.adapters) return;
  flags.add("--enable-lora");
  flags.add("--max-lora-rank", *std::ranges::lower_bound(kLoraRanks, job.model.adapters->rank));
}

void add_stages(const Layout& layout, Script& script) {
  script.flags.add("--pipeline-parallel-size", layout.pp);
  if (layout.pp == 1) return;
  const std::vector<int> layers = decoder_layers(layout);
  if (std::ranges::min(layers) == 0)
    throw Obstacle("a stage holds nothing but the embedding or the head", {"--pp", "1"});
  script.environment["VLLM_PP_LAYER_PARTITION"] = fmt::format("{}", fmt::join(layers, ","));
}

Launch vllm_launch(const Export& job) {
  const Layout& layout = job.plan.layout;
  // One server's experts always span all its replicas, and its nodes are all equally full.
  const Hosts all(job.plan.cluster, layout.devices());
  const bool is_apart = job.model.has_experts() ? layout.ep * layout.expert_tp < layout.stage_size()
                                                : all.last_gpus != all.gpus;
  const int servers = is_apart ? layout.dp : 1;
  const Hosts hosts(job.plan.cluster, layout.devices() / servers);
  if (hosts.last_gpus != hosts.gpus)
    throw Obstacle(fmt::format("a server's {} GPUs do not fill whole nodes of {}",
                               layout.devices() / servers, hosts.gpus));
  const std::string& model = job.model.location;
  Script script{
      .paragraphs = job.heading,
      .program = "vllm serve " + shell_word(model.starts_with('-') ? "./" + model : model)};
  script.paragraphs.push_back(
      "Put your own checkpoint's name or folder after `serve`. The times hold up to --max-num-seqs "
      "and --max-model-len. " +
      hosts.instructions());
  if (servers > 1)
    script.paragraphs.push_back(fmt::format(
        "This is one of {} servers: give each its own GPUs (CUDA_VISIBLE_DEVICES) and --port.",
        servers));
  script.flags.add("--tensor-parallel-size", layout.tp());
  add_stages(layout, script);
  script.flags.add("--data-parallel-size", layout.dp / servers);
  script.flags.add_if(layout.ep > 1, "--enable-expert-parallel");
  add_limits(job, script);
  if (hosts.count > 1) {
    script.flags.add("--nnodes", hosts.count);
    script.tail =
        fmt::format("--node-rank {0} --master-addr {1} \\\n  $([ {0} = 0 ] || echo --headless) ",
                    kNodeRank, kMasterAddress);
  }
  return script_launch(script, job.file);
}

}  // namespace

Exporter vllm_exporter() { return {"vllm", "serve.sh", check_vllm_job, vllm_launch}; }

}  // namespace tp_plan
