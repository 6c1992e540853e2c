#include "exports/megatron_settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "exports/expert_library.hpp"
#include "exports/megatron_layers.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/schedules/overlap.hpp"

namespace tp_plan {
namespace {

void add_dispatcher(const Plan& plan, Script& script) {
  Flags& flags = script.flags;
  const Dispatcher dispatcher = dispatcher_of(plan);
  if (dispatcher == Dispatcher::AllToAll || dispatcher == Dispatcher::AllGather) {
    flags.add("--moe-token-dispatcher-type",
              dispatcher == Dispatcher::AllToAll ? "alltoall" : "allgather");
  } else {
    // Both take only the fp32 probabilities that every exported router has.
    flags.add("--moe-token-dispatcher-type", "flex");
    flags.add("--moe-flex-dispatcher-backend", name_of(dispatcher));
    script.installs.push_back(expert_library_package(plan, 1));
    script.environment.merge(expert_library_environment(plan));
  }
  flags.add_if(plan.target->is_on("fused_permutation"), "--moe-permute-fusion");
}

/// The parts of a layer with experts whose sizes do not depend on the router.
std::vector<std::string> captured_modules(const Plan& plan, const TransformerSpec& spec) {
  std::vector<std::string> modules = {"attn", "moe_router"};
  // With a capacity, the all-to-all reads its sizes on the host as it prepares.
  if (dispatcher_of(plan) != Dispatcher::AllToAll || !plan.workload.expert_capacity)
    modules.emplace_back("moe_preprocess");
  if (spec.recurrent && spec.recurrent->kind == Recurrence::Mamba2) modules.emplace_back("mamba");
  // Megatron knows of dense layers only from --moe-layer-freq, which a hybrid does not have.
  if (!is_megatron_hybrid(spec) && !std::ranges::all_of(spec.layers, &LayerKind::has_experts) &&
      !overlap_of(plan).pairs_passes)
    modules.emplace_back("mlp");
  return modules;
}

void add_cuda_graphs(const Plan& plan, const TransformerSpec& spec, Script& script) {
  script.flags.add("--cuda-graph-impl", "transformer_engine");
  if (plan.graph.has_experts())
    script.flags.add_list("--cuda-graph-modules", captured_modules(plan, spec));
  script.flags.add("--te-rng-tracker");
  // Without this, Megatron refuses to start where the allocator has expandable segments.
  script.environment["NCCL_GRAPH_REGISTER"] = "0";
}

void add_number_format(const Plan& plan, Flags& flags) {
  const DType dtype = plan.workload.precision();
  flags.add_if(dtype == DType::Nvfp4, "--fp4-format", "e2m1");
  flags.add_if(dtype == DType::Nvfp4, "--fp4-recipe", "nvfp4");
  if (dtype != DType::Fp8 && dtype != DType::Mxfp8) return;
  const std::string recipe = dtype == DType::Mxfp8 ? "mxfp8" : plan.target->setting("fp8_recipe");
  // With a scale for each block, gradients need no wider exponent than the rest.
  flags.add("--fp8-format", recipe == "mxfp8" || recipe == "blockwise" ? "e4m3" : "hybrid");
  flags.add("--fp8-recipe", recipe);
  // By default, a delayed scale would follow the one step before.
  flags.add_if(recipe == "delayed", "--fp8-amax-history-len", 1024);
  flags.add_if(recipe == "delayed", "--fp8-amax-compute-algo", "max");
  flags.add_if(has_fp8_weights(plan), "--fp8-param-gather");
}

}  // namespace

void add_megatron_settings(const Plan& plan, const TransformerSpec& spec, Script& script) {
  Flags& flags = script.flags;
  if (plan.graph.has_experts()) add_dispatcher(plan, script);
  if (plan.target->is_on("fused_cross_entropy")) {
    flags.add("--cross-entropy-loss-fusion");
    // Megatron's own fusion would still keep the logits in fp32.
    flags.add("--cross-entropy-fusion-impl", "te");
  }
  if (overlaps_tp(plan)) {
    flags.add("--tp-comm-overlap");
    // Transformer Engine does not start without multicast, which needs an NVSwitch of Hopper's.
    const Cluster& cluster = plan.cluster;
    if (!has_nvlink(cluster) || !is_hopper_or_later(cluster.device) || cluster.links[0].devices < 8)
      script.environment["UB_SKIPMC"] = "1";
  }
  if (replays_graphs(plan)) add_cuda_graphs(plan, spec, script);
  add_number_format(plan, flags);
}

std::string transformer_engine_package(const Plan& plan) {
  return fmt::format("Transformer Engine {} or later for PyTorch",
                     plan.target->is_on("fused_cross_entropy") ? "2.19" : "2.12");
}

}  // namespace tp_plan
