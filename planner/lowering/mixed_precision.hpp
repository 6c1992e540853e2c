#pragma once

#include <vector>

#include "planner/plan.hpp"

// Which tensors PyTorch's type promotion and autocast leave in fp32, in a model of transformers.

namespace tp_plan {

/// Whether a module computes with this parameter in fp32, rather than with a 16-bit copy.
bool is_seen_in_fp32(const Plan& plan, int parameter);

/// Whether a GEMM on this parameter runs in fp32.
inline bool multiplies_in_fp32(const Plan& plan, int parameter) {
  return is_seen_in_fp32(plan, parameter) && !plan.target->traits.autocasts;
}

/// For each tensor, whether it is an activation in fp32. Empty if the target has none.
std::vector<bool> fp32_activations(const Plan& plan);

/// Whether another framework writes this activation in 8 bits, as only quantised GEMMs read it.
bool is_kept_in_fp8(const Graph& graph, const Workload& workload, const Traits& traits, int index);

}  // namespace tp_plan
