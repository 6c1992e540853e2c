#pragma once

#include <vector>

#include "planner/lowering/block_lowering.hpp"
#include "planner/lowering/buckets.hpp"

namespace tp_plan {

/// What a stage keeps between training steps (weights, gradients and optimizer state), and the
/// tasks that it runs once in each step.
class StageState {
 public:
  StageState(ProgramRecorder& emitter, int stage, const std::vector<std::vector<Segment>>& chunks);

  /// Allocates the parameters of a run of layers, and adds their optimizer steps.
  std::vector<ParameterBucket> add_parameters(const LayerRun& run);

  /// The parameters that several layers use. ZeRO shards only their optimizer state, as their
  /// weights and gradients are needed at both ends of a micro-batch.
  [[nodiscard]] const FixedTensors& shared() const { return shared_; }
  [[nodiscard]] const std::vector<ParameterBucket>& shared_buckets() const {
    return shared_buckets_;
  }
  [[nodiscard]] const Operand& loss() const { return loss_; }
  /// Whether the last micro-batch overlaps each layer's gradient reduction with the next layer's
  /// backward pass. A pipeline does not, as that would hold up the earlier stages.
  [[nodiscard]] bool reduces_in_backward() const;

  struct Tasks {
    Task prepare{Phase::Prepare};
    Task reduce{Phase::Reduce};
    Task update{Phase::Update};
  };
  Tasks finish() &&;

 private:
  void add_totals();
  void add_update_scratch();
  Operand add_total(const std::string& name, const TensorLayout& layout);
  void add_shared_parameter(int tensor, const std::vector<int>& holders);
  ParameterBucket add_bucket(std::vector<BucketMember> members, const LayerRun& run,
                             bool is_duplicate);
  void record_into(Task& task, const LayerRun& run);

  ProgramRecorder& emitter_;
  const Plan& plan_;
  int stage_;
  Tasks tasks_;
  Task tied_;  // the reduction of tied weights, which runs after that of all layers
  Operand loss_;
  Operand squared_norm_;
  std::int64_t update_scratch_bytes_ = 0;
  FixedTensors shared_;
  std::vector<ParameterBucket> shared_buckets_;
};

/// Adds the bucket's parameters to `tensors`, as views into the two flat operands of `whole`.
void add_views(const ParameterBucket& bucket, const ValueAndGradient& whole, const Emitter& emitter,
               FixedTensors& tensors);

}  // namespace tp_plan
