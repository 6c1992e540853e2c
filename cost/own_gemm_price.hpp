#pragma once

#include "cost/own_kernel_price.hpp"
#include "cost/signature.hpp"

// What the native backend's dense GEMMs cost on a GPU.

namespace tp_plan {

void add_own_gemm_sizes(const Kernel& kernel, Signature& signature);
double own_gemm_seconds(const Signature& signature, const DeviceSpec& device);

}  // namespace tp_plan
