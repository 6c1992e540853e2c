#pragma once

#include "cost/hardware/cluster.hpp"
#include "cost/signature.hpp"

namespace tp_plan {

/// The kernel's time with a well-tuned vendor library. A GEMM does at least `least_waste` times its
/// useful arithmetic.
double kernel_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device,
                      double least_waste = 1);

}  // namespace tp_plan
