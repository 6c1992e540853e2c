#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/cluster.hpp"

// The software that will run a plan, if it is not this project's backend. docs/targets.md describes
// each trait and figure.

namespace tp_plan {

enum class SelectiveKind : std::uint8_t { Attention, Norms, NormsAndActivations, Products };
constexpr auto enum_names(SelectiveKind) {
  return name_list("attention", "norms", "norms_and_activations", "products");
}

/// Who gets the layers that do not divide over the stages; or else stages fill up by weight.
enum class StageRule : std::uint8_t { First, Middle, ByWeight };
constexpr auto enum_names(StageRule) { return name_list("first", "middle", "by_weight"); }

/// What changes the steps of a Program. The defaults are those of `native`.
struct Traits {
  bool flash_attention = true;
  bool portable_attention = false;  // FlashAttention-2, rather than the GPU's best kernel
  int softmax_batch_multiple = 1;   // other counts of heads take a slow softmax
  bool dropout = false;
  bool joins_projections = false;
  bool half_gradients = false;
  bool casts_weights = false;  // from the master's shard, as they are gathered
  bool shards_in_pipeline = true;
  bool regathers = true;
  bool keeps_activated_gate = false;
  SelectiveKind selective = SelectiveKind::NormsAndActivations;
  bool recomputes_whole_layer = false;
  StageRule stage_rule = StageRule::Middle;
  bool ends_take_layer_slot = false;
  bool splits_messages = false;
  int vocabulary_multiple = 1;
  bool pads_each_shard = false;
  bool grouped_experts = false;
  bool sends_token_once = false;  // to a node, however many of its experts are there
  bool engine_all_reduce = false;
  bool splits_decoding = true;    // into a micro-batch for each stage
  bool tabulates_rotary = false;  // for every position that the model was trained on
  bool pads_cache_groups = false;
  int packed_expert_multiple = 1;  // to which the sides of quantised experts are padded
};

/// The layouts that it accepts.
struct LayoutRules {
  std::vector<std::string> tasks;
  std::vector<std::string> degrees;  // that may be above 1
  std::vector<std::string> schedules;
  std::vector<std::string> recompute;
  std::vector<std::string> sequence_parallel;
  std::vector<std::string> cp_exchanges;
  std::vector<std::string> zero;
  int most_zero_in_pipeline = 3;
  int most_zero_with_experts = 3;
  bool uneven_stages = true;
  bool hybrid_zero = false;
  bool tp_overlap = false;
  bool tp_above_kv_heads = false;
  bool uneven_widths = false;
  bool tied_in_pipeline = true;
  bool short_pipelines = true;    // of fewer micro-batches than stages
  bool carves_from_zero = false;  // cp and ep come out of the ranks that share out the weights
  bool one_expert_split = false;  // by ep or by expert-tp, over the ranks of tp or of a stage
};

/// The numbers that are fitted to measured runs.
enum class Figure : std::uint8_t {
  // Times as long as the hardware's own.
  Matmul,
  ExpertMatmul,
  Fp8Matmul,
  Attention,
  DecodeAttention,
  Collectives,
  ExpertExchange,
  ExpertNetwork,  // besides, across nodes
  ZeroExchange,
  GradientExchange,
  Network,  // of the kind that joins the nodes, whichever the target
  // Times the least traffic to memory.
  Elementwise,
  Dropout,  // and the sums of biases' gradients
  Softmax,
  Loss,
  Optimizer,
  Routing,
  Copies,
  Fp8Casts,
  Accumulation,  // bytes for each weight, where its gradient is added up apart from the product
  // The share of communication that holds up the arithmetic beside it.
  TensorExposed,
  TpOverlapExposed,
  ContextExposed,
  ExpertsExposed,
  ZeroExposed,
  GradientsExposed,
  PipelineExposed,
  WavesExposed,  // of a product's idle last wave, which newer libraries fill
  HostExposed,   // of the shorter of a layer's time on the host and on the device
  Jitter,
  Pace,  // of everything: only a cluster's own runs move it from 1
  // Seconds.
  CollectiveDelay,
  KernelHost,
  CollectiveHost,
  RoutingHost,
  Fp8Host,
  StepStall,
  TaskStall,
  RoutingStall,
  PromptsStall,
  TokenStall,
  SequenceStall,
  // Memory, from here on.
  WholeStateBytes,
  ShardedStateBytes,
  NormBytes,
  LogitBytes,
  LogitScratchBytes,
  WorkspaceBytes,
  LayerCopies,
  Fragmentation,
  CachedShare,
  CachedLargest,
  CachedUnderTp,
  HeadroomShare,
  HeadroomLargest,
  ContextBytes,
  Communicators,
};
constexpr auto enum_names(Figure) {
  return name_list(
      "matmul", "expert_matmul", "fp8_matmul", "attention", "decode_attention", "collectives",
      "expert_exchange", "expert_network", "zero_exchange", "gradient_exchange", "network",
      "elementwise", "dropout", "softmax", "loss", "optimizer", "routing", "copies", "fp8_casts",
      "accumulation_bytes", "tensor_exposed", "tp_overlap_exposed", "context_exposed",
      "experts_exposed", "zero_exposed", "gradients_exposed", "pipeline_exposed", "waves_exposed",
      "host_exposed", "jitter", "pace", "collective_delay_s", "kernel_host_s", "collective_host_s",
      "routing_host_s", "fp8_host_s", "step_stall_s", "task_stall_s", "routing_stall_s",
      "prompts_stall_s", "token_stall_s", "sequence_stall_s", "whole_state_bytes",
      "sharded_state_bytes", "norm_bytes", "logit_bytes", "logit_scratch_bytes", "workspace_bytes",
      "layer_copies", "fragmentation", "cached_share", "cached_largest", "cached_under_tp",
      "headroom_share", "headroom_largest", "context_bytes", "communicators");
}

constexpr bool is_of_memory(Figure figure) { return figure >= Figure::WholeStateBytes; }
constexpr bool is_exposed_share(Figure figure) {
  return figure >= Figure::TensorExposed && figure <= Figure::HostExposed;
}

struct Target {
  std::string name;
  std::string title;  // with the generation, as `--target` takes it
  Traits traits{};
  LayoutRules rules{};
  std::array<double, kEnumSize<Figure>> figures{};
  /// The part of a data file that states each figure; empty for one that is not fitted.
  std::array<std::string, kEnumSize<Figure>> owners{};

  double operator[](Figure figure) const { return figures[ordinal(figure)]; }
};

inline const Traits& traits_of(const Cluster& cluster) {
  static constexpr Traits kNative;
  return cluster.target ? cluster.target->traits : kNative;
}

/// 0 for `native`.
inline double figure_of(const Cluster& cluster, Figure figure) {
  return cluster.target ? (*cluster.target)[figure] : 0;
}

inline std::string target_title(const Cluster& cluster) {
  return cluster.target ? cluster.target->title : "native";
}

}  // namespace tp_plan
