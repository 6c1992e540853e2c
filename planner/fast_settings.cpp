#include "planner/fast_settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cost/frameworks/target.hpp"
#include "cost/hardware/cluster.hpp"
#include "models/multi_token_prediction.hpp"
#include "planner/lowering/schedules/overlap.hpp"
#include "planner/serving/token_exchange.hpp"

namespace tp_plan {
namespace {

bool is_fp8(DType precision) { return precision == DType::Fp8 || precision == DType::Mxfp8; }

/// DeepEP's kernels are compiled for groups within a node, and for these numbers of whole nodes.
bool deepep_takes(int ranks, const Cluster& cluster) {
  constexpr std::array kSizes = {2, 4, 8, 16, 24, 32, 64, 128, 144, 160};
  // It takes each eight consecutive ranks to share NVLink.
  constexpr int kNvlinkPeers = 8;
  return std::ranges::count(kSizes, ranks) > 0 &&
         std::min(ranks, kNvlinkPeers) <= cluster.links[0].devices;
}

/// HybridEP's group lies within one NVLink domain, or has equal parts in several.
bool hybridep_takes(int ranks, const Cluster& cluster) {
  const int domain = cluster.links.empty() ? 1 : cluster.links[0].devices;
  return ranks <= domain || ranks % domain == 0;
}

/// Megatron cannot capture sparse attention, or layers that mix several residual streams.
bool can_capture_layers(const Graph& graph) {
  return std::ranges::none_of(graph.ops, [](const Operator& op) {
    return op.is_sparse() || op.kind == OpKind::Indexer || op.kind == OpKind::CompressedAttention;
  });
}

/// Recomputed attention must draw its dropout mask again, which a graph cannot.
bool has_attention_dropout(const Graph& graph) {
  return std::ranges::any_of(graph.ops,
                             [](const Operator& op) { return op.attends() && op.dropout > 0; });
}

bool library_takes(Dispatcher dispatcher, int ranks, const Cluster& cluster) {
  return (dispatcher != Dispatcher::DeepEp || deepep_takes(ranks, cluster)) &&
         (dispatcher != Dispatcher::HybridEp || hybridep_takes(ranks, cluster));
}

/// What stands against graphs, whatever is recomputed.
const char* capture_obstacle(const Graph& graph, const Target& target, const Layout& layout) {
  // Without dropped tokens, the host must read how many rows each exchange has.
  if (target.traits.graph_scope == GraphScope::Step)
    return layout.ep > 1 ? "cuda_graphs needs ep = 1" : nullptr;
  if (layout.zero == 3) return "cuda_graphs allows at most ZeRO 1";
  return can_capture_layers(graph) ? nullptr : "cuda_graphs cannot capture sparse attention";
}

bool is_megatron(const Target& target) { return target.name == "megatron"; }

/// Megatron turns the overlap off for a whole model once it builds a GEMM that has no buffer in
/// Transformer Engine, as latent attention and multi-token prediction have. Those buffers are in
/// bf16. torchtitan's overlapped GEMMs would skip their adapters.
bool can_overlap_gemms(const Plan& plan) {
  const Graph& graph = plan.graph;
  // The ranks write into each other's memory, so they must share a node.
  const int tp = plan.layout.tp();
  if (!plan.workload.tp_overlap || tp == 1 || tp > plan.cluster.links[0].devices) return false;
  if (!is_megatron(plan.target))
    return plan.target->name != "torchtitan" ||
           std::ranges::none_of(graph.tensors, &Tensor::is_adapter);
  return plan.workload.dtype == DType::Bf16 && mtp_depth(graph) == 0 &&
         std::ranges::count(graph.ops, OpKind::LatentAttention, &Operator::kind) == 0;
}

std::string pinned(const Target& target, const std::string& key) {
  const auto found = target.stated.find(key);
  return found == target.stated.end() ? "" : found->second;
}

}  // namespace

Dispatcher dispatcher_of(const Plan& plan) {
  const Dispatcher wanted = plan.target->traits.dispatcher;
  const int ranks = plan.layout.ep * plan.layout.expert_tp;
  return ranks > 1 && library_takes(wanted, ranks, plan.cluster) ? wanted : Dispatcher::AllToAll;
}

bool exchanges_tokens(const Plan& plan) { return token_exchange(plan) != TokenExchange::Gather; }

bool graphs_allow(Recompute level, const Graph& graph, const Target& target) {
  return target.traits.graph_scope != GraphScope::Layers || level == Recompute::None ||
         (level == Recompute::Selective && !has_attention_dropout(graph));
}

bool replays_graphs(const Plan& plan) {
  return plan.target->traits.graph_scope != GraphScope::None &&
         capture_obstacle(plan.graph, plan.target, plan.layout) == nullptr &&
         graphs_allow(plan.layout.recompute(), plan.graph, plan.target);
}

bool has_fp8_weights(const Plan& plan) {
  // The master weights, from which the fp8 ones are cast, belong to the sharded optimizer.
  return is_fp8(plan.workload.precision()) && plan.target->is_on("fp8_weights") &&
         plan.workload.optimizer != Optimizer::Sgd &&
         (plan.layout.zero > 0 || plan.layout.replicas() == 1);
}

bool overlaps_tp(const Plan& plan) { return can_overlap_gemms(plan) && plan.sequence_parallel(); }

bool regathers_inputs(const Plan& plan) {
  const Target& target = plan.target;
  return target.traits.regathers ||
         (target.name == "torchtitan" && target.is_current && can_overlap_gemms(plan));
}

bool usually_overlaps_tp(Platform platform) {
  return platform.target.rules.tp_overlap && platform.target.is_on("tp_overlap");
}

DType precision_under(const Target& target, DType precision) {
  return precision == DType::Fp8 && target.setting("fp8_recipe") == "mxfp8" ? DType::Mxfp8
                                                                            : precision;
}

std::optional<WorkloadFault> setting_fault(Platform platform, const Workload& workload) {
  const auto& [cluster, target] = platform;
  const DeviceSpec& device = cluster.device;
  const auto fault = [&](const std::string& key, const std::string& problem) {
    return WorkloadFault{"set", fmt::format("{}={}: {}", key, pinned(target, key), problem),
                         "leave that setting out; if a plan file brings it, --set another value"};
  };
  const std::string dispatcher = pinned(target, "moe_dispatcher");
  if ((dispatcher == "deepep" || dispatcher == "hybridep") &&
      !(has_nvlink(cluster) && is_hopper_or_later(device)))
    return fault(
        "moe_dispatcher",
        fmt::format("it needs Hopper or Blackwell GPUs on NVLink, and not the {}", device.name));
  if (dispatcher == "all-gather" && target.name == "torchtitan")
    return fault("moe_dispatcher", "torchtitan has only all-to-all, deepep and hybridep");
  const std::string recipe = pinned(target, "fp8_recipe");
  if (recipe == "rowwise" && is_megatron(target))
    return fault("fp8_recipe", "megatron has only delayed, tensorwise, blockwise and mxfp8");
  if (recipe == "blockwise" && !is_hopper_or_later(device))
    return fault("fp8_recipe",
                 fmt::format("it needs Hopper or Blackwell GPUs, and not the {}", device.name));
  if (pinned(target, "cuda_graphs") == "true" && device.is_amd())
    return fault("cuda_graphs", fmt::format("{} captures none on AMD's GPUs", target.name));
  if (pinned(target, "recompute_experts") == "true" &&
      (target.is_on("cuda_graphs") || target.is_on("expert_overlap") || recipe == "delayed"))
    return fault("recompute_experts",
                 "megatron cannot combine it with cuda_graphs, expert_overlap or delayed scaling");
  if (!recipe.empty() && !is_fp8(workload.precision()))
    return WorkloadFault{"set", "fp8_recipe: the job is not in fp8",
                         "add --dtype fp8, or leave that setting out"};
  if (!recipe.empty() && recipe != "mxfp8" && workload.precision() == DType::Mxfp8)
    return fault("fp8_recipe", "--dtype mxfp8 is a recipe of its own");
  return std::nullopt;
}

std::string pinned_setting_obstacle(const Graph& graph, Platform platform, const Workload& workload,
                                    const Layout& layout) {
  const auto& [cluster, target] = platform;
  if (pinned(target, "cuda_graphs") == "true") {
    if (const char* const obstacle = capture_obstacle(graph, target, layout)) return obstacle;
  }
  const int ranks = layout.ep * layout.expert_tp;
  if (target.stated.contains("moe_dispatcher") && ranks > 1 &&
      !library_takes(target.traits.dispatcher, ranks, cluster))
    return fmt::format("{} cannot exchange tokens among {} of these GPUs",
                       name_of(target.traits.dispatcher), ranks);
  if (pinned(target, "fp8_weights") == "true" && is_fp8(workload.precision()) && layout.zero == 0 &&
      layout.replicas() > 1)
    return "fp8_weights needs ZeRO";
  return "";
}

std::string sharded_optimizer_obstacle(const Graph& graph, const Target& target,
                                       const Workload& workload, const Layout& layout) {
  if (!is_megatron(target) || layout.zero == 0) return "";
  if (workload.optimizer == Optimizer::Sgd && layout.zero < 3)
    return "its distributed optimizer has no SGD";
  // The experts' replicas are divided into as many groups as those of the other weights.
  const int span = layout.ep * layout.expert_tp;
  if (graph.has_experts() && layout.zero_shards * layout.tp() % span != 0)
    return fmt::format("ep × expert-tp = {} does not divide tp times ZeRO's {} shards", span,
                       layout.zero_shards);
  return "";
}

std::map<std::string, std::string> settings_in_effect(const Plan& plan) {
  const Target& target = plan.target;
  std::map<std::string, std::string> settings;
  if (plan.workload.inference || !target.setting("sharding").empty()) return settings;
  const auto add = [&](const std::string& key, bool acts, const auto& value) {
    if (acts && std::ranges::count(target.rules.settable, key) > 0)
      settings[key] = fmt::format("{}", value);
  };
  const bool has_experts = plan.graph.has_experts();
  const DType precision = plan.workload.precision();
  for (const char* key : {"compiled", "fused_cross_entropy"}) add(key, true, target.setting(key));
  add("cuda_graphs", true, replays_graphs(plan));
  add("tp_overlap", plan.layout.tp() > 1, overlaps_tp(plan));
  const Overlap overlap = overlap_of(plan);
  add("pipeline_overlap", plan.layout.pp > 1, overlap.messaging == Messaging::Overlapped);
  add("expert_overlap", plan.layout.ep > 1, overlap.pairs_passes);
  add("recompute_experts", has_experts && plan.layout.recompute() == Recompute::Selective,
      target.setting("recompute_experts"));
  add("fused_permutation", has_experts, target.setting("fused_permutation"));
  add("moe_dispatcher", has_experts && plan.layout.ep * plan.layout.expert_tp > 1,
      name_of(dispatcher_of(plan)));
  add("fp8_recipe", precision == DType::Fp8, target.setting("fp8_recipe"));
  add("fp8_weights", is_fp8(precision), has_fp8_weights(plan));
  return settings;
}

}  // namespace tp_plan
