#pragma once

#include <string>

#include "models/graph.hpp"

// LoRA on routed experts, in the form of PEFT's `target_parameters`: each expert has its own A and
// B, and its gate and up matrices share one A.

namespace tp_plan {

constexpr const char* kLoraRankDim = "lora_rank";

/// Whether the pattern is a name that transformers has for this matrix of experts, whatever the
/// checkpoint calls it: gate_proj, up_proj, gate_up_proj or down_proj.
bool is_fused_expert_name(const Graph& graph, int tensor, const std::string& pattern);

struct ExpertAdapters {
  bool up = false;
  bool down = false;
  std::int64_t rank = 1;
  double scale = 1;
};

/// Adds the adapters of an `experts` operator to `owner`, the object of its block in a graph file.
void add_expert_adapters(Json& owner, const Graph& graph, const Operator& op,
                         const ExpertAdapters& adapters);

/// Takes them out of an operator's object again.
void remove_expert_adapters(Json& node);

}  // namespace tp_plan
