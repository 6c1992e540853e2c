#pragma once

#include <vector>

#include "cost/frameworks/target.hpp"
#include "planner/lowering/passes/pass.hpp"
#include "planner/plan.hpp"
#include "program/generation.hpp"
#include "program/instruction.hpp"

namespace tp_plan {

struct LoweringOptions {
  bool dropout = false;
  /// Use a two-level all-reduce wherever possible, not only where it is faster.
  bool force_two_level = false;
  bool force_tp_overlap = false;   // use tp rings wherever possible, if the workload allows overlap
  bool reduce_in_backward = true;  // off where only the layers' own work is of interest
  bool bucket_for_each_parameter = false;  // as the inner search prices them
  /// Off for a Program that is only priced, as labels and checkpoint names take much of the time.
  bool labels_operators = true;
  bool whole_generation = false;  // lower every decode step, not only the few that pricing needs
  Pass pass = Pass::Training;     // the pass that an emitter lowers
  const PassObserver* observer = nullptr;
  bool fuses_kernels = true;   // off, each operator runs as the inner search prices it
  double balancing_loss = 0;   // the weight of the experts' balancing loss
  bool decays_vectors = true;  // if off, norms and biases get buckets without weight decay
  /// Set for a profile of layers, by block. Only the passes through these blocks are lowered. Any
  /// other layer just hands its buffers on, and there is no update.
  const std::vector<bool>* profiled_blocks = nullptr;
  bool samples = false;  // generation draws its tokens, and does not take the best
};

/// Receives the instructions that the lowering produces. The search's emitter sums their prices and
/// ProgramRecorder records them, so what is priced is what runs.
class Emitter {
 public:
  /// Only the graph, cluster, workload and layout of `plan` are read.
  Emitter(const Plan& plan, const LoweringOptions& options);
  Emitter(const Emitter&) = delete;
  Emitter& operator=(const Emitter&) = delete;
  virtual ~Emitter() = default;

  virtual Operand allocate(const TensorLayout& layout) = 0;
  virtual void emit(Action&& action) = 0;
  /// Reshards `from` into `into`, whose sharding differs. An emitter may cache what that costs.
  virtual void convert(const Operand& from, const Operand& into);

  void kernel(KernelKind kind, std::vector<Operand> inputs, std::vector<Operand> outputs,
              KernelOptions&& kernel_options = {}) {
    emit(Action(std::in_place_type<Kernel>, kind, std::move(inputs), std::move(outputs),
                std::move(kernel_options)));
  }

  /// Emits a wait for the host. Only other frameworks have these.
  void stall(StallCause cause, std::int64_t count = 1) {
    if (!traits.own_backend) kernel(KernelKind::Stall, {}, {}, StallOptions{cause, count});
  }
  [[nodiscard]] DType parameter_gradient_dtype() const {
    return traits.half_gradients ? plan.workload.dtype : DType::Fp32;
  }

  /// A plain array of the same size on every rank.
  [[nodiscard]] TensorLayout on_each_rank(DType dtype, const Shape& shape) const {
    return {dtype, shape, Sharding::filled(mesh.axis_count(), {})};
  }
  Operand allocate_flat(DType dtype, std::int64_t elements) {
    return allocate(on_each_rank(dtype, {elements}));
  }

  [[nodiscard]] TensorLayout value_layout(int tensor, const Sharding& sharding) const;
  /// `sharding` is that of the value, from which the gradient's is derived.
  [[nodiscard]] TensorLayout gradient_layout(int tensor, const Sharding& sharding) const;

  /// The number of pieces that the loss splits the tokens into. Their logits reuse one buffer.
  [[nodiscard]] int loss_chunks() const;

  /// The quantised type that the operator's GEMMs compute in, if any.
  [[nodiscard]] std::optional<DType> gemm_dtype(const Operator& op) const;

  const Plan& plan;
  const Graph& graph;
  const Mesh mesh;
  const LoweringOptions options;
  const Traits& traits;

 private:
  [[nodiscard]] DType activation_dtype(int tensor) const {
    return !is_fp32_.empty() && is_fp32_[tensor] ? DType::Fp32 : plan.workload.dtype;
  }

  std::vector<bool> is_fp32_;  // by tensor
};

}  // namespace tp_plan
