#pragma once

#include <vector>

#include "planner/lowering/ops/operator_lowering.hpp"

// The copies of weights that FSDP2 and autocast hold around the embedding and the output head of
// a transformers model, where its passes have their peaks.

namespace tp_plan {

/// The gathered weights of the layer that backward fetches while it works on the head; 0 without
/// FSDP2.
double prefetched_bytes(const Emitter& emitter);

/// FSDP2 fetches the embedding during the first layer's backward pass, even if it is frozen. This
/// is by how much that pass then outgrows those of the segment's later layers, which have more
/// checkpoints of `input_bytes` beside them.
double embedding_prefetch_bytes(const Segment& segment, std::int64_t input_bytes,
                                const Emitter& emitter);

/// Reserves those copies during the forward pass of the head or of the loss, beside `live`.
void hold_beside_head(const OperatorCall& call, std::vector<Operand> live, Emitter& emitter);

}  // namespace tp_plan
