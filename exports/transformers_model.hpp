#pragma once

#include <string>
#include <vector>

#include "exports/exporters.hpp"

// What the exports that run a model of transformers have in common.

namespace tp_plan {

/// Throws an Obstacle if transformers lacks the model, or does not run it as it is priced.
void check_transformers_model(const ModelFacts& model, const Workload& workload);

/// The attention implementation of transformers to use. Where possible, it is one that does not
/// hold all of this model's scores in memory.
std::string attention_implementation(const ModelFacts& model, const Workload& workload,
                                     const DeviceSpec& device);

/// The packages without which transformers falls back to loops in PyTorch.
std::vector<std::string> recurrence_kernels(const TransformerSpec& spec);

/// The key `zero_optimization` of DeepSpeed's config.
Json zero_optimization(int stage);

}  // namespace tp_plan
