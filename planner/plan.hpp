#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/headroom.hpp"
#include "cost/frameworks/target.hpp"
#include "models/graph.hpp"
#include "planner/layout.hpp"
#include "planner/optimizer.hpp"

namespace tp_plan {

constexpr int kMaxGlobalBatch = 1 << 20;
constexpr std::int64_t kMaxSeqLen = std::int64_t{1} << 24U;

constexpr double kMaxExpertLoad = 1e6;

struct Inference {
  std::int64_t input_len = 1;
  std::int64_t output_len = 1;
  DType kv_dtype = DType::Fp32;
  bool is_under_load = false;  // the plan is one server of a ServingPlan, and not a static batch

  /// The tokens that pass through the model. The last output token is sampled but never fed back.
  [[nodiscard]] std::int64_t seq_len() const { return input_len + output_len - 1; }
};

/// The training state that lives in the host's memory.
enum class Offload : std::uint8_t {
  None,
  Optimizer,  // master weights and moments
  All,        // weights and gradients too; a layer's are fetched when it runs
};
constexpr auto enum_names(Offload) { return name_list("none", "optimizer", "all"); }

struct Workload {
  std::int64_t seq_len = 1;
  int global_batch = 1;
  DType dtype = DType::Fp32;
  Optimizer optimizer = Optimizer::AdamW;
  /// Whether tp's collectives may be cut into pieces that overlap with their GEMMs.
  bool tp_overlap = false;
  // The next two are multiples of an even share of the tokens.
  double expert_imbalance = 1.25;           // what the busiest rank is expected to get
  std::optional<double> expert_capacity{};  // what an expert takes from a rank; the rest is dropped
  /// The type of the layers' weight matrices and their GEMMs, if it is narrower than `dtype`.
  std::optional<DType> quantised{};
  std::optional<Inference> inference{};  // then `global_batch` sequences are served at once

  // These three save memory and leave the numbers alone, so the search may choose them.
  Offload offload = Offload::None;
  bool offload_activations = false;  // the inputs of fully recomputed layers wait on the host
  bool chunked_loss = false;         // the logits are never held whole

  /// Each micro-batch also passes forward through a frozen model, as in DPO.
  bool has_reference = false;
  /// The mean length of a sample, if samples are shorter than `seq_len`. They are then either
  /// packed into sequences, or padded to the longest of their micro-batch.
  std::optional<std::int64_t> mean_len{};
  bool packing = true;

  [[nodiscard]] bool is_padded() const { return mean_len && !packing; }

  /// The precision as `--dtype` names it.
  [[nodiscard]] DType precision() const { return quantised.value_or(dtype); }
  /// Also sets the dtype of the KV cache.
  void set_precision(DType precision) {
    quantised = is_quantised(precision) ? std::optional(precision) : std::nullopt;
    dtype = quantised ? DType::Bf16 : precision;
    if (inference) inference->kv_dtype = usual_kv_dtype();
  }
  /// A block-scaled cache costs accuracy and few engines have one, so it must be asked for.
  [[nodiscard]] DType usual_kv_dtype() const {
    return is_block_scaled(precision()) ? dtype : precision();
  }
};

/// bf16 on a GPU that has it, and fp32 on CPUs.
DType usual_dtype(const DeviceSpec& device);

/// The workload must be one of inference.
const Inference& inference_of(const Workload& workload);

/// How a tensor is sharded between its producer and its consumers. The consumers share the
/// communication that reshards the producer's output to this.
struct TensorSharding {
  Sharding sharding;
  /// The backward pass saves the producer's output instead, and repeats that communication.
  bool regather = false;

  friend auto operator<=>(const TensorSharding&, const TensorSharding&) = default;
};

struct Plan {
  /// In training, the graph's batch dimension is one micro-batch of all dp ranks together. In
  /// inference the graph describes a decode step: seq counts the sequences of a micro-batch, and
  /// batch has one entry for each replica.
  Graph graph;
  Cluster cluster;
  SharedTarget target;
  Workload workload;
  Layout layout;
  std::vector<Strategy> strategies{};  // of each operator
  std::vector<TensorSharding>
      tensor_shardings{};  // of each tensor; inputs are fed as each reader wants them
  // Inputs of the search, which the plan file keeps for the launch and for later searches.
  Headroom headroom{};
  std::optional<double> max_token_s{};  // the limit on TPOT in the file's goal
  /// The GPUs on offer, if the plan's cluster is only the part of them that it uses.
  int offered_devices = 0;

  [[nodiscard]] Platform platform() const { return {cluster, target}; }
  /// Samples in a micro-batch of the fullest rank.
  [[nodiscard]] int micro_batch() const;
  /// Sequences of the fullest replica, in a step.
  [[nodiscard]] int replica_batch() const;
  [[nodiscard]] bool sequence_parallel() const;
  [[nodiscard]] double flops_per_step() const {
    return training_flops(graph) * layout.micro_batches;
  }
};

/// A plan with its sizes set, and no strategies yet. Without chunks, it gets one with all layers.
Plan empty_plan(Graph graph, Cluster cluster, SharedTarget target, const Workload& workload,
                Layout layout);

/// The same strategies and tensor shardings under another layout with the same tp axes. The ranks
/// are ordered as the plan's target orders them.
Plan with_layout(Plan plan, Cluster cluster, const Workload& workload, Layout layout);

/// What stands against this workload on this model and cluster.
struct WorkloadFault {
  std::string field;  // the key in a plan file's workload
  std::string problem;
  std::string remedy;
};
std::optional<WorkloadFault> workload_fault(const Graph& graph, const Cluster& cluster,
                                            const Workload& workload);

/// What stands against this target on these GPUs, if the workload itself has no fault.
std::optional<WorkloadFault> platform_fault(const Graph& graph, Platform platform,
                                            const Workload& workload);

/// Whether a tp axis splits the sequence. `dims` are a tensor's, or an operator's factors.
bool splits_tokens(const Plan& plan, const Dims& dims, const Sharding& sharding);

/// The placements on the data axes: dp splits the batch, and cp splits the sequence. A tensor that
/// lacks the dimension is replicated.
Sharding data_placements(const Layout& layout, const Dims& dims);

/// Such as "optimizer+activations"; empty if nothing is offloaded.
std::string offload_text(const Workload& workload);

/// Such as "dp=2 tp=4 (2×2) pp=2 1f1b micro-batch=1 sp=on zero=1".
std::string describe_layout(const Plan& plan);

}  // namespace tp_plan
