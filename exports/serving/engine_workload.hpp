#pragma once

#include <string>

#include "exports/exporters.hpp"

// What the exports of all serving engines share.

namespace tp_plan {

/// Throws an Obstacle for what no engine does: dropping tokens, or going past the model's context.
void check_engine_workload(const ExportWorkload& request);

/// Throws an Obstacle unless the GPU is an Ampere or later, and the dtype has 16 bits.
void check_fused_kernels(const ExportWorkload& request);

/// Throws an Obstacle unless the KV cache is in the dtype, in fp8, or for plain attention on the
/// B200's family in nvfp4.
void check_cache_dtype(const ExportWorkload& request);

/// The layers of each stage, with commas between them.
std::string stage_layers_text(const Plan& plan, const ModelFacts& model);

/// Such as "bfloat16".
const char* torch_dtype(DType dtype);

}  // namespace tp_plan
