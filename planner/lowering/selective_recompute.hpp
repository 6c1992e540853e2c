#pragma once

#include "planner/lowering/emitter.hpp"

// What the frameworks' kinds of selective recomputation save, and what they drop.
namespace tp_plan {

/// Whether the AllButGemms policy saves this operator's output. It saves attention and GEMMs, but
/// in a model with experts it recomputes attention's output projection to make room.
bool is_saved_gemm(const Operator& op, const Block& block, const Graph& graph);

/// torchtitan's overlapped GEMMs save a shard of their gathered input by themselves, so that
/// recomputing the norm before them frees nothing.
bool feeds_overlapped_gemm(const Operator& op, const Emitter& emitter);

/// Whether Transformer Engine's selective checkpointing of this kind drops the operator's output.
bool is_dropped_module(SelectiveKind kind, int index, const Block& block, const Graph& graph);

}  // namespace tp_plan
