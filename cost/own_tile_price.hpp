#pragma once

#include "cost/hardware/cluster.hpp"
#include "cost/signature.hpp"

// The native CUDA backend's kernels that multiply on tensor cores themselves.

namespace tp_plan {

double grouped_product_seconds(const Signature& signature, const DeviceSpec& device);
double split_attention_seconds(const Signature& signature, const DeviceSpec& device);

/// The traffic of attention to a KV cache. Its scores stay in shared memory, but the result of each
/// split is written and read again.
std::int64_t split_attention_bytes(const Kernel& kernel, const Mesh& mesh,
                                   const Signature& signature);

/// The rate of multiply-adds without tensor cores.
double fp32_peak(const DeviceSpec& device);

}  // namespace tp_plan
