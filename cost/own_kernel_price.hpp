#pragma once

#include "cost/hardware/cluster.hpp"
#include "cost/signature.hpp"

namespace tp_plan {

/// The kernel's time on this project's CUDA backend, which in places is slower than a library.
double own_kernel_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device);

/// The time to move so many bytes at the rate of a kernel of this kind.
double traffic_seconds(double bytes, KernelKind kind, const DeviceSpec& device);

}  // namespace tp_plan
