#include <algorithm>
#include <filesystem>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "exports/data.hpp"
#include "exports/exporters.hpp"
#include "exports/megatron_layers.hpp"
#include "exports/megatron_model.hpp"
#include "exports/megatron_settings.hpp"
#include "exports/plan_facts.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/target_rules.hpp"

namespace tp_plan {
namespace {

void check_megatron_format(DType dtype, const DeviceSpec& device) {
  if (!is_block_scaled(dtype)) return;
  if (device.is_amd() || device.architecture == Architecture::BlackwellRtx)
    throw Obstacle(
        fmt::format("its recipes for block-scaled types are for the B200's family, and not the {}",
                    device.name),
        {.dtype = DType::Fp8});
  if (dtype == DType::Mxfp4)
    throw Obstacle("the dtype is mxfp4, and its only 4-bit recipe is nvfp4",
                   {.dtype = DType::Nvfp4});
}

std::vector<std::string> megatron_installs(const Plan& plan) {
  if (plan.cluster.device.is_amd())
    return {"PyTorch for ROCm", "Megatron-LM with Megatron-Core 0.21",
            "ROCm's builds of Apex and of " + transformer_engine_package(plan)};
  return {"Megatron-LM with Megatron-Core 0.21", transformer_engine_package(plan),
          "Apex with its CUDA extensions, for the fused accumulation of gradients"};
}

/// Megatron's other way to compute sparse attention holds the score of every pair of tokens.
void check_sparse_kernels(const Workload& workload, const DeviceSpec& device) {
  const Architecture own = device.architecture;
  if (own != Architecture::Unstated && own != Architecture::Hopper &&
      own != Architecture::Blackwell)
    throw Obstacle(
        fmt::format("its fused kernels for sparse attention are for Hopper and the B200's family, "
                    "and not the {}",
                    device.name));
  if (device.kind == DeviceKind::Gpu && workload.dtype != DType::Bf16)
    throw Obstacle("its fused kernels for sparse attention need bf16", {.dtype = DType::Bf16});
}

void check_megatron_workload(const ExportWorkload& request) {
  const ModelFacts& model = request.model;
  const Workload& workload = request.workload;
  Flags unused;
  add_megatron_model(model, workload.seq_len, unused);
  if (model.spec.indexer || model.spec.compressed)
    check_sparse_kernels(workload, request.cluster.device);
  if (model.adapters || model.is_partly_frozen)
    throw Obstacle("adapters or frozen parameters, where it trains every parameter");
  if (workload.optimizer != Optimizer::AdamW && workload.optimizer != Optimizer::Sgd)
    throw Obstacle(fmt::format("the optimizer is {}", name_of(workload.optimizer)),
                   {.optimizer = Optimizer::AdamW});
  check_megatron_format(workload.precision(), request.cluster.device);
  check_no_tp_overlap_on_amd(workload, request.cluster.device);
  check_pinned_settings({request.cluster, request.target}, workload);
}

const char* context_exchange(const Layout& layout, const TransformerSpec& spec) {
  // An indexer chooses among all keys, so they are gathered whichever exchange the plan names.
  if (spec.indexer) return "allgather";
  return layout.cp_exchange == ContextExchange::Ring ? "p2p" : "a2a";
}

void add_degrees(const Plan& plan, const TransformerSpec& spec, Flags& flags) {
  const Layout& layout = plan.layout;
  flags.add("--tensor-model-parallel-size", layout.tp());
  flags.add_if(plan.sequence_parallel(), "--sequence-parallel");
  flags.add("--pipeline-model-parallel-size", layout.pp);
  add_megatron_chunks(layout, spec, flags);
  flags.add_if(has_pipelines_inside(layout), "--use-tp-pp-dp-mapping");
  flags.add("--context-parallel-size", layout.cp);
  flags.add_if(layout.cp > 1, "--cp-comm-type", context_exchange(layout, spec));
  if (!plan.graph.has_experts()) return;
  flags.add("--expert-model-parallel-size", layout.ep);
  flags.add("--expert-tensor-parallel-size", layout.expert_tp);
  flags.add("--moe-grouped-gemm");
  if (const auto capacity = plan.workload.expert_capacity)
    flags.add("--moe-expert-capacity-factor", *capacity);
}

void add_overlap(const Plan& plan, const TransformerSpec& spec, Script& script) {
  const Overlap overlap = overlap_of(plan);
  Flags& flags = script.flags;
  // By itself, Megatron overlaps messages only between the warm-up and the cool-down.
  if (plan.layout.interleaves())
    flags.add(overlap.messaging == Messaging::Overlapped
                  ? "--overlap-p2p-communication-warmup-flush"
                  : "--no-overlap-p2p-communication");
  if (!overlap.pairs_passes) return;
  flags.add("--overlap-moe-expert-parallel-comm");
  // With one connection, the kernels of the two micro-batches would queue behind each other.
  script.environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "32";
  // Weight gradients cannot be put off under tp overlap, or in a graph of attention with biases.
  const bool has_biases = spec.attention_bias || spec.attention_out_bias;
  flags.add_if(!overlaps_tp(plan) && !(replays_graphs(plan) && has_biases),
               "--delay-wgrad-compute");
}

void add_zero(const Plan& plan, Flags& flags) {
  const Layout& layout = plan.layout;
  if (layout.zero == 3) {
    flags.add("--use-megatron-fsdp");
    flags.add("--data-parallel-sharding-strategy", "optim_grads_params");
    flags.add("--ckpt-format", "fsdp_dtensor");
  }
  // Only that optimizer casts its master weights to fp8, so even one replica may need it.
  flags.add_if(layout.zero > 0 || has_fp8_weights(plan), "--use-distributed-optimizer");
  if (layout.zero > 0 && layout.zero_shards < layout.replicas())
    flags.add("--num-distributed-optimizer-instances", layout.replicas() / layout.zero_shards);
  flags.add_if(layout.replicas() > 1, "--overlap-grad-reduce");
  flags.add_if(layout.zero > 0, "--overlap-param-gather");
}

/// Megatron's "block" method recomputes the first N layers of every chunk. Returns N, or 0 if the
/// plan does not follow that pattern or recomputes every layer.
int recomputed_block(const Layout& layout) {
  const std::vector<int> layers = decoder_layers(layout);
  const int most = std::ranges::max(layout.chunks, {}, &Chunk::full).full;
  for (int index = 0; index < length(layers); ++index) {
    const Chunk& chunk = layout.chunks[index];
    if (chunk.selective > 0 || chunk.full != std::min(most, layers[index])) return 0;
  }
  return most < std::ranges::max(layers) ? most : 0;
}

void add_recompute(const Plan& plan, const TransformerSpec& spec, Flags& flags) {
  // The block method would keep the input of each branch, and skip multi-token prediction.
  const int branches = megatron_layers_in_each(spec);
  const int block = branches > 1 || spec.mtp_depth > 0 ? 0 : recomputed_block(plan.layout);
  const Recompute level = block > 0 ? Recompute::Full : uniform_recompute(plan);
  if (level == Recompute::None) return;
  flags.add("--recompute-granularity", name_of(level));
  if (level == Recompute::Selective) {
    const SelectiveKind kind = selective_kind(plan.graph, plan.target->traits);
    std::vector<std::string> modules = {kind == SelectiveKind::Attention ? "core_attn"
                                                                         : "layernorm"};
    if (kind == SelectiveKind::NormsAndExperts) modules.emplace_back("moe");
    flags.add_list("--recompute-modules", modules);
    return;
  }
  flags.add("--recompute-method", block > 0 ? "block" : "uniform");
  flags.add("--recompute-num-layers", std::max(block, branches));
}

/// Adds a load-balancing loss. Without one, a router sends most tokens to a few experts.
void add_balancing(const ModelFacts& model, const Workload& workload, Script& script) {
  const bool has_bias = model.spec.experts.choice_bias;  // such a bias does most of the balancing
  const double usual = has_bias ? 1e-4 : 1e-2;
  script.flags.add("--moe-router-load-balancing-type", has_bias ? "seq_aux_loss" : "aux_loss");
  script.flags.add("--moe-aux-loss-coeff",
                   model.balancing_weight > 0 ? model.balancing_weight : usual);
  script.paragraphs.push_back(fmt::format(
      "The prediction is for balanced experts, of which the busiest rank gets {} times the mean. "
      "The auxiliary loss balances them in time; the first steps can need more memory.",
      workload.expert_imbalance));
}

/// No flag freezes the indexers of compressed attention, so a module beside the script does.
/// Returns its path.
std::string add_frozen_indexers(const std::string& file, Script& script) {
  script.paragraphs.emplace_back(
      "Keep frozen_indexers.py beside this script on every node. It freezes the indexers, as the "
      "plan does, so load them from a checkpoint.");
  script.prologue += R"sh(export PYTHONPATH="$(dirname -- "$0")${PYTHONPATH:+:$PYTHONPATH}")sh";
  script.prologue += '\n';
  script.flags.add("--spec", "frozen_indexers", "stack_spec");
  return std::filesystem::path(file).replace_filename("frozen_indexers.py").string();
}

Launch megatron_launch(const Export& request) {
  const Plan& plan = request.plan;
  const Workload& workload = plan.workload;
  const TransformerSpec& spec = request.model.spec;
  const Hosts hosts(plan.cluster, plan.cluster.devices);
  Script script{.paragraphs = request.heading,
                .program = torchrun(hosts) +
                           (is_megatron_hybrid(spec) ? " pretrain_hybrid.py" : " pretrain_gpt.py")};
  script.paragraphs.insert(script.paragraphs.end(),
                           {"Run it in Megatron-LM's folder. " + hosts.instructions(),
                            "The flags from --mock-data on make a trial run: put your data, "
                            "tokenizer and schedule there."});
  script.installs = megatron_installs(plan);
  if (const std::string kernels = megatron_kernel_package(spec); !kernels.empty())
    script.installs.push_back(kernels);
  // Megatron's FSDP (ZeRO 3) needs concurrent streams, so it does not get this limit. ROCm ignores
  // the variable, but under tp or cp Megatron does not start without it.
  const bool is_read = !plan.cluster.device.is_amd() || plan.layout.tp() * plan.layout.cp > 1;
  if (plan.layout.zero < 3 && is_read) script.environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1";
  Flags& flags = script.flags;
  add_degrees(plan, spec, flags);
  add_overlap(plan, spec, script);
  add_zero(plan, flags);
  add_recompute(plan, spec, flags);
  add_megatron_model(request.model, workload.seq_len, flags);
  const std::string module_file =
      spec.compressed && spec.indexer ? add_frozen_indexers(request.file, script) : "";
  if (request.model.has_experts()) add_balancing(request.model, workload, script);
  add_megatron_workload(plan, flags);
  // The kernels are causal by themselves, and the mask would take a byte for each pair of tokens.
  flags.add("--no-create-attention-mask-in-dataloader");
  add_megatron_settings(plan, spec, script);
  add_megatron_trial(flags);
  Launch launch = script_launch(script, request.file);
  if (!module_file.empty()) {
    launch.further_files = {{module_file, std::string(frozen_indexers_py())}};
    launch.steps = {"Keep frozen_indexers.py beside the script on every node."};
  }
  launch.record_file = "train.log";
  launch.record_source = "save the output of the first and the last node in one file";
  launch.slurm = slurm_script(launch.command, plan.cluster, hosts);
  return launch;
}

}  // namespace

Exporter megatron_exporter() {
  return {"megatron", "launch.sh", check_megatron_workload, megatron_launch};
}

}  // namespace tp_plan
