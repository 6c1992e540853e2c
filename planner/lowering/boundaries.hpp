#pragma once

#include <algorithm>

#include "planner/lowering/block_lowering.hpp"

namespace tp_plan {

/// The activations and gradients that pass between the layers of a chunk. Each layer writes its
/// output into the next layer's copy of the input buffer.
class Boundaries {
 public:
  /// The loss has no sharding, so a chunk that ends in the loss uses the buffer `loss` as its
  /// output.
  Boundaries(const std::vector<Segment>& segments, const Operand& loss, ProgramRecorder& emitter);

  [[nodiscard]] const ValueAndGradient& input() const { return carried_.front(); }
  [[nodiscard]] const ValueAndGradient& output() const { return carried_.back(); }

  /// Adds the input and the output of a segment's layers to `fixed`.
  void bind(int segment, FixedTensors& fixed) const;

 private:
  [[nodiscard]] ValueAndGradient declare(int tensor, int copies) const;

  const std::vector<Segment>& segments_;
  ProgramRecorder& emitter_;
  std::vector<ValueAndGradient> carried_;
};

/// The bytes that a rank sends between stages. In some frameworks, the ranks that hold copies of
/// the tensor each send only a part of it.
std::int64_t message_bytes(const Plan& plan, const TensorLayout& layout);

/// The chunk at the other end of a training step's message.
inline int partner_chunk(Phase message, int chunk) {
  return message == Phase::ReceiveInput || message == Phase::SendGradient ? chunk - 1 : chunk + 1;
}
/// Both ends give a message the same tag, and no other boundary or direction has it.
inline int message_tag(Phase message, int chunk) {
  return (2 * std::max(chunk, partner_chunk(message, chunk))) +
         (message < Phase::ReceiveGradient ? 0 : 1);
}

/// Sends or receives one operand, between the stages of two chunks.
Instruction stage_transfer(bool sends, const Operand& operand,
                           std::pair<int, int> own_and_other_chunk, int tag,
                           const Emitter& emitter);

}  // namespace tp_plan
