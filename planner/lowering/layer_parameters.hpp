#pragma once

#include <vector>

#include "planner/lowering/passes/prefetch.hpp"
#include "planner/lowering/stage_state.hpp"

namespace tp_plan {

/// The instructions of a run of layers that recompute alike.
struct SegmentLoops {
  PrefetchLoop forward;
  PrefetchLoop backward;
  PrefetchLoop weights;  // the weight gradients, if the schedule splits the backward pass
  // The gradient reduction, if the last micro-batch's backward pass runs it.
  std::vector<Instruction> reduction{};
  std::vector<Loop> held_to_end{};

  /// Keeps the operands of each layer until the chunk's whole backward pass has ended.
  void hold_to_end(std::vector<Operand> operands) {
    held_to_end.push_back(
        {"", forward.loop.count, 0, false, {{Reservation{.keeps = std::move(operands)}}}});
  }
};

/// Whether any instruction of the loop touches the buffer.
bool uses_buffer(const Loop& loop, int buffer);

/// What each micro-batch does with the parameters of a run of layers: it gathers their weights, and
/// collects and reduces their gradients.
class LayerParameters {
 public:
  /// Allocates the parameters. All arguments must outlive this.
  LayerParameters(const LayerRun& run, bool splits_backward, SegmentLoops& loops, StageState& state,
                  ProgramRecorder& emitter);

  // These three come before the layer's own instructions, or those of a reference model.
  /// Gives the layer its weights, and the buffers that its gradients are added into.
  void bind(BlockBuffers& buffers);
  /// FSDP gathers and reduces in every micro-batch what other stages of ZeRO leave to the step's
  /// end. A chunk's first layer also stands for the unit of all that is in no layer.
  void exchange_units(bool is_first);
  void gather_for_reference();

  // These two come after them.
  /// Autograd keeps the head's gradient of a tied weight apart until the embedding's has come, and
  /// only then adds both to those of earlier micro-batches.
  void hold_tied_gradients();
  /// Gathers again those of ZeRO 3's weights that the backward pass reads.
  void gather_for_backward();

  [[nodiscard]] bool are_all_trained() const;
  /// The buffers of gradients that do not last.
  [[nodiscard]] const std::vector<int>& gradient_buffers() const { return gradient_buffers_; }

 private:
  template <class Lower>
  void record(std::vector<Instruction>& instructions, const Lower& lower);
  void label();
  [[nodiscard]] bool is_transient(const Operand& operand) const;
  void begin_gradient(const Operand& gradient, std::vector<Instruction>& instructions);
  void begin_shared_gradients();
  Operand lower_gradient(const ParameterBucket& bucket);
  Operand gathered(const ParameterBucket& bucket);

  const LayerRun& run_;
  bool splits_backward_;
  SegmentLoops& loops_;
  StageState& state_;
  ProgramRecorder& emitter_;
  std::vector<ParameterBucket> buckets_;
  std::vector<Operand> backward_weights_;
  std::vector<int> gradient_buffers_;
};

}  // namespace tp_plan
