#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cost/hardware/cluster.hpp"

// A target is the software that will run a plan. Its file in cost/data/targets is the one
// description that its layout rules, its lowering, its prices and its export read.
// docs/target-files.md describes each trait and coefficient.

namespace tp_plan {

enum class SelectiveKind : std::uint8_t {
  Attention,
  UnfusedNorms,
  NormsAndExperts,
  NormsAndActivations,
  Gemms,
  AllButGemms
};
constexpr auto enum_names(SelectiveKind) {
  return name_list("attention", "unfused_norms", "norms_and_experts", "norms_and_activations",
                   "products", "all_but_products");
}

/// Which stages get the extra layers when the layers do not divide evenly. With ByWeight, stages
/// are instead filled up by weight.
enum class StageRule : std::uint8_t { First, Middle, ByWeight };
constexpr auto enum_names(StageRule) { return name_list("first", "middle", "by_weight"); }

enum class Dispatcher : std::uint8_t { AllToAll, AllGather, DeepEp, HybridEp };
constexpr auto enum_names(Dispatcher) {
  return name_list("all-to-all", "all-gather", "deepep", "hybridep");
}

/// What one CUDA graph holds: a layer's forward or backward pass, or all passes of a step.
enum class GraphScope : std::uint8_t { None, Layers, Step };
constexpr auto enum_names(GraphScope) { return name_list("none", "layers", "step"); }

/// What changes the instructions of a Program, or the way in which they are priced.
struct Traits {
  /// The target is this project's backend, which runs the Program's own kernels and collectives.
  /// For any other target the Program imitates that framework, and is only priced.
  bool own_backend = false;
  /// Each buffer has a fixed place in one allocation. Otherwise there is a caching allocator.
  bool static_arena = false;
  bool flash_attention = true;
  bool portable_attention = false;  // FlashAttention-2, rather than the GPU's best kernel
  /// An unfused softmax is slow unless a rank's heads × micro-batch is a multiple of this.
  int softmax_batch_multiple = 1;
  bool dropout = false;
  bool joins_projections = false;
  bool half_gradients = false;
  bool casts_weights = false;  // weights are cast from the fp32 master shard as they are gathered
  bool shards_in_pipeline = true;
  /// ZeRO gives each shard whole experts if there are enough, and pads the shards to one size.
  bool shards_whole_experts = false;
  bool defers_gradients = false;  // ZeRO 2 keeps gradients unsharded until the last micro-batch
  /// ZeRO stages below this one free their gradients after a step.
  int frees_gradients_below_zero = 0;
  bool fp32_frozen_weights = false;
  bool gathers_tied_twice = false;  // a tied weight is gathered once for each module that has it
  /// ZeRO 3 gathers weights into new storage, whereas FSDP refills the same storage.
  bool swaps_weights = false;
  bool splits_only_layers = false;  // tp leaves the embedding whole, and gathers the logits
  bool regathers = true;
  bool gathers_keys = false;   // cp all-gathers keys and values, and keeps them
  bool eager_modules = false;  // it runs transformers' modules eagerly, operator by operator
  /// It runs a traced module's own code under `parallelize`, as planner/module_rules.hpp describes.
  /// FSDP2 has a unit for each layer and one for the rest, and exchanges each in every micro-batch.
  bool wraps_module = false;
  /// The loss splits the tokens into this many chunks, and holds the logits of one at a time.
  int loss_chunks = 1;
  bool keeps_activated_gate = false;
  SelectiveKind selective = SelectiveKind::NormsAndActivations;
  bool recomputes_whole_layer = false;
  StageRule stage_rule = StageRule::Middle;
  bool ends_take_layer_slot = false;
  bool splits_messages = false;
  /// A split backward pass is two runs of autograd. The first frees nothing, and the second would
  /// recompute a checkpointed layer once for each weight, so no layer may be checkpointed.
  bool retains_graph = false;
  bool batches_messages = false;  // the messages between two tasks are posted together
  // The settings `pipeline_overlap` and `expert_overlap`.
  bool overlaps_messages = false;
  bool overlaps_experts = false;
  /// The multiprocessors that the experts' exchange takes from another micro-batch's kernels.
  int exchange_multiprocessors = 0;
  /// Tensors that layers share, and token ids, can reach later stages. Otherwise stages are cut
  /// only where nothing but a layer's output passes.
  bool passes_shared_tensors = true;
  int vocabulary_multiple = 1;
  bool pads_each_shard = false;
  bool grouped_experts = false;
  Dispatcher dispatcher = Dispatcher::AllToAll;
  GraphScope graph_scope = GraphScope::None;
  /// The traffic that casting an element of a quantised GEMM's first operand adds.
  int cast_bytes = 1;
  /// Norms and activation functions write a quantised GEMM's input in 8 bits, and the quantised
  /// weights last, in both orientations.
  bool keeps_quantised = false;
  /// Up to this ZeRO stage, each matrix is gathered as a list with a tensor for each rank.
  int lists_up_to_zero = 0;
  bool engine_all_reduce = false;
  bool splits_decoding = true;    // a decode batch is split into one micro-batch for each stage
  bool pipelines_inside = false;  // a pipeline's ranks are consecutive, and replicas outermost
  bool reads_in_chunks = false;   // chunked prefill: a long prompt is processed in pieces
  /// It stores rotary tables for every position that the model was trained on.
  bool tabulates_rotary = false;
  bool pads_cache_groups = false;  // the cache is paged as in vLLM
  /// Above 1, experts are padded as in vLLM, and to a multiple of this on an unknown architecture.
  int packed_expert_multiple = 1;
  /// On a GPU that lacks a block-scaled type, it keeps weights in it and widens them as it reads.
  bool widens_weights = false;
  bool takes_views = false;  // kernels read strided operands, so nothing is permuted or sliced
  // How an engine under a load forms its batches: see SchedulerRules.
  bool mixes_prompts = true;
  bool looks_ahead = false;
  /// Up to so many tokens, graphs of the stretches between two attentions replay any batch.
  int graphed_tokens = 0;

  /// If false, trained weights, their gradients and the moments all have the workload's dtype.
  bool master_weights = true;
  /// Master weights are the parameters themselves, so gradients are fp32 and no 16-bit copy lasts.
  bool fp32_parameters = false;
  bool fp32_adapters = false;  // adapters are such parameters, with master weights or without
  bool autocasts = false;      // GEMMs cast their fp32 operands to the workload's dtype
  bool widens_adapter_inputs = false;  // even if autocast then casts them back
  bool mixes_shards = false;           // FSDP's mixed precision: modules see only 16-bit parameters
  bool upcasts_unpacked = false;    // beside quantised matrices, other frozen weights are in fp32
  bool fuses_norms = false;         // fused kernels replace the eager modules' norms
  bool foreach_optimizer = false;   // the update needs one more moment of all parameters at once
  bool buckets_gradients = false;   // replicas reduce a second, lasting copy of the gradients
  bool offloads_gradients = false;  // an offloaded optimizer takes the gradients with it
  bool pages_moments = false;       // the moments are in unified memory, which the host backs
  bool dequantises = false;   // a quantised matrix is widened into scratch memory for each GEMM
  bool packs_experts = true;  // if false, bitsandbytes leaves routed experts in 16 bits
  /// FSDP1. The embedding and the head stay gathered until backward has ended, and with frozen
  /// weights so do each layer's input and its gradient. PEFT sees its adapters' fp32 shards.
  bool flat_parameters = false;
  /// Each rank holds a whole quantised model in the host's memory before it takes its shard.
  bool loads_packed_whole = false;
  /// A chunked loss makes tiles of logits of so many tokens and words, and makes them again in
  /// backward. With 0, a chunk is as large as the head's input, and is made once.
  int loss_tile_tokens = 0;
  int loss_tile_words = 0;
};

/// The layouts that a target accepts.
struct LayoutRules {
  /// None of the other rules applies. The search then also chooses each operator's strategy, each
  /// stage's layers and each layer's activation checkpointing, which other frameworks fix by
  /// convention.
  bool any_layout = false;
  bool nvidia_only = false;  // this holds with `any_layout` too
  std::vector<std::string> tasks;
  std::vector<std::string> degrees;  // the parallel degrees that may be above 1
  std::vector<std::string> schedules;
  std::vector<std::string> recompute;
  std::vector<std::string> sequence_parallel;
  std::vector<std::string> cp_exchanges;
  std::vector<std::string> zero;
  /// Of `offload-optimizer`, `offload-all`, `offload-activations`, `chunked-loss`, `muon`,
  /// `reference-model` and `mean-len`, those that it has.
  std::vector<std::string> features;
  std::vector<std::string> settable;                // the settings that `--set` may pin
  std::vector<std::string> schedules_with_overlap;  // those that `pipeline_overlap` applies to
  int least_blocking_interleaved_pp = 2;            // without that overlap
  int least_zero_with_offload = 0;
  int most_zero_in_pipeline = 3;
  int most_zero_with_experts = 3;
  bool uneven_stages = true;
  bool hybrid_zero = false;
  bool tp_overlap = false;
  bool recomputes_first_layers =
      false;  // full checkpointing may cover only each chunk's first layers
  bool tp_above_kv_heads = false;
  bool uneven_widths = false;
  bool tied_in_pipeline = true;
  bool shared_keys_in_pipeline = true;
  bool short_pipelines = true;    // a pipeline may have fewer micro-batches than stages
  bool carves_from_zero = false;  // cp and ep are taken out of the ranks that shard the weights
  /// Experts are split by ep or by expert-tp, not both, over the ranks of tp or of a stage.
  bool one_expert_split = false;
  bool one_degree = false;          // of tp, cp and ep, at most one is above 1
  bool either_order = false;        // either replicas or stages may be outermost in the rank order
  bool empty_stages = true;         // a stage may hold only the embedding or the head
  bool whole_nodes = false;         // a server lies within a node, or fills several
  bool whole_scale_blocks = false;  // each shard of a quantised matrix must hold whole scale blocks
  /// A layout needs pp or sequence parallelism; other layouts belong to another program.
  bool pipeline_or_sequence_parallel = false;
  int most_zero_with_quantised = 3;
  std::vector<std::string> unsplit_quantisations;  // quantisation methods that rule out tp and ep
  std::vector<std::string> families_without_tp;
  std::vector<std::string> families_without_cp;
  std::vector<std::string> families_with_ep;          // empty if all have it
  std::vector<std::string> families_with_cut_blocks;  // exempt from `whole_scale_blocks`
  // Operators, by their names in a graph file, that rule out a degree.
  std::vector<std::string> operators_without_tp;
  std::vector<std::string> operators_without_cp;
  std::vector<std::string> operators_without_pp;
  std::vector<std::string> operators_without_expert_overlap;
};

/// The numbers that are fitted to measured runs.
enum class Coefficient : std::uint8_t {
  // Factors on the time that the hardware model gives.
  Matmul,
  ExpertMatmul,
  Fp8Matmul,
  Attention,
  AttentionDropout,  // a further factor on fused attention that draws a mask
  DecodeAttention,
  Collectives,
  ExpertExchange,
  ZeroExchange,
  GradientExchange,
  ExpertArithmetic,  // a further factor on the arithmetic alone of the experts' GEMMs
  CacheTransfer,     // between the pools for prefill and for decoding
  // Factors on a kernel's minimal memory traffic.
  Elementwise,
  Dropout,  // also covers the sums that give the gradients of biases
  Softmax,
  Loss,
  Optimizer,
  HostOptimizer,
  Routing,
  Copies,
  Fp8Casts,
  /// Extra bytes moved for each weight, if its gradient is accumulated outside the GEMM.
  Accumulation,
  // Exposed shares: the part of a communication that delays the compute it overlaps with.
  TensorExposed,
  TpOverlapExposed,
  ContextExposed,
  ExpertsExposed,
  ZeroExposed,
  GradientsExposed,
  HostExposed,  // of the shorter of a layer's time on the host and on the device
  /// The share of the kernels without arithmetic that are launched by themselves, and not fused.
  UnfusedShare,
  ReservedShare,  // as in SchedulerRules
  Jitter,
  Pace,  // a factor on all times; only a cluster's own runs move it from 1
  // Times in seconds.
  CollectiveDelay,
  KernelHost,
  CollectiveHost,
  RoutingHost,
  ExpertHost,
  Fp8Host,
  StepStall,
  TaskStall,
  RoutingStall,
  PromptsStall,
  TokenStall,
  SequenceStall,
  ListStall,
  RequestHost,
  RequestDelay,
  PromptTokenDelay,
  HandOverDelay,
  // The coefficients from here on describe memory.
  WholeStateBytes,
  ShardedStateBytes,
  NormBytes,
  LogitBytes,
  LogitScratchBytes,
  HeadScratchBytes,
  RoutedBytes,
  RoutedInnerBytes,
  RoutedScratchBytes,
  UpdateBytes,
  SamplerBytes,
  GraphBytes,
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
constexpr auto enum_names(Coefficient) {
  return name_list(
      "matmul", "expert_matmul", "fp8_matmul", "attention", "attention_dropout", "decode_attention",
      "collectives", "expert_exchange", "zero_exchange", "gradient_exchange", "expert_arithmetic",
      "cache_transfer", "elementwise", "dropout", "softmax", "loss", "optimizer", "host_optimizer",
      "routing", "copies", "fp8_casts", "accumulation_bytes", "tensor_exposed",
      "tp_overlap_exposed", "context_exposed", "experts_exposed", "zero_exposed",
      "gradients_exposed", "host_exposed", "unfused_share", "reserved_share", "jitter", "pace",
      "collective_delay_s", "kernel_host_s", "collective_host_s", "routing_host_s", "expert_host_s",
      "fp8_host_s", "step_stall_s", "task_stall_s", "routing_stall_s", "prompts_stall_s",
      "token_stall_s", "sequence_stall_s", "list_stall_s", "request_host_s", "request_delay_s",
      "prompt_token_delay_s", "hand_over_delay_s", "whole_state_bytes", "sharded_state_bytes",
      "norm_bytes", "logit_bytes", "logit_scratch_bytes", "head_scratch_bytes", "routed_bytes",
      "routed_inner_bytes", "routed_scratch_bytes", "update_bytes", "sampler_bytes", "graph_bytes",
      "workspace_bytes", "layer_copies", "fragmentation", "cached_share", "cached_largest",
      "cached_under_tp", "headroom_share", "headroom_largest", "context_bytes", "communicators");
}

constexpr bool is_of_memory(Coefficient coefficient) {
  return coefficient >= Coefficient::WholeStateBytes;
}
constexpr bool is_exposed_share(Coefficient coefficient) {
  return coefficient >= Coefficient::TensorExposed && coefficient <= Coefficient::HostExposed;
}

struct Target {
  std::string name;
  std::string title;       // with the generation, as `--target` takes it
  bool is_current = true;  // the newest generation, which is the one that is exported
  /// If the name stands for several programs: all of them, and the one that this describes.
  std::vector<std::string> programs{};
  std::string program{};
  std::string aside{};  // why the target's other program cannot take this workload
  // Every setting's word, and those of them that the user stated.
  std::map<std::string, std::string> settings{};
  std::map<std::string, std::string> stated{};
  Traits traits{};
  LayoutRules rules{};
  std::array<double, kEnumSize<Coefficient>> coefficients{};
  /// The part of a data file that states each coefficient; empty for one that is not fitted.
  std::array<std::string, kEnumSize<Coefficient>> owners{};

  double operator[](Coefficient coefficient) const { return coefficients[ordinal(coefficient)]; }
  /// Empty if the target has no such setting.
  [[nodiscard]] std::string setting(const std::string& key) const {
    const auto found = settings.find(key);
    return found == settings.end() ? "" : found->second;
  }
  [[nodiscard]] bool is_on(const std::string& key) const { return setting(key) == "true"; }
  /// For people, such as "deepspeed (transformers)".
  [[nodiscard]] std::string label() const {
    return program.empty() || program == name ? title : title + " (" + program + ")";
  }
};

/// A shared pointer to a target, because plans are copied often. The default is `native`.
class SharedTarget {
 public:
  SharedTarget();
  explicit SharedTarget(Target target)
      : target_(std::make_shared<const Target>(std::move(target))) {}

  // NOLINTNEXTLINE(google-explicit-constructor): it stands in for the target.
  operator const Target&() const { return *target_; }
  const Target& operator*() const { return *target_; }
  const Target* operator->() const { return target_.get(); }
  double operator[](Coefficient coefficient) const { return (*target_)[coefficient]; }

 private:
  std::shared_ptr<const Target> target_;
};

/// The hardware and the software together, which is what a price depends on. It owns neither.
struct Platform {
  const Cluster& cluster;
  const Target& target;
};

/// The native backend on this cluster.
Platform natively(const Cluster& cluster);

/// The most prompt tokens that an engine with chunked prefill processes at once. As in vLLM's
/// server, that depends on the GPU's memory.
inline std::int64_t prompt_chunk_tokens(const DeviceSpec& device) {
  return device.memory_bytes >= std::int64_t{70} << 30U ? 8192 : 2048;
}

/// The share of a prefill's tokens whose activations live at one time.
inline double live_prompt_share(Platform platform, std::int64_t tokens) {
  const std::int64_t chunk = prompt_chunk_tokens(platform.cluster.device);
  return platform.target.traits.reads_in_chunks && tokens > chunk
             ? static_cast<double>(chunk) / static_cast<double>(tokens)
             : 1;
}

inline bool has_nvlink(const Cluster& cluster) {
  return !cluster.links.empty() && cluster.links[0].kind == "nvlink";
}

/// Of NVIDIA's GPUs for data centres.
inline bool is_hopper_or_later(const DeviceSpec& device) {
  return device.architecture == Architecture::Hopper ||
         device.architecture == Architecture::Blackwell;
}

/// Such a GPU has neither bf16 nor FlashAttention-2.
inline bool is_before_ampere(const DeviceSpec& device) {
  return device.peak_flops[ordinal(DType::Fp16)] > 0 &&
         device.peak_flops[ordinal(DType::Bf16)] == 0;
}

}  // namespace tp_plan
