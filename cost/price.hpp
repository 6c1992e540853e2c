#pragma once

#include "cost/frameworks/target.hpp"
#include "cost/signature.hpp"

namespace tp_plan {

/// The arithmetic that a kernel does; 0 for one that memory alone bounds.
double kernel_flops(const Signature& signature);

/// How long an instruction keeps a rank busy if a vendor's library runs it, by the model alone.
double library_seconds(const Signature& signature, const Cluster& cluster);

/// The same on the native backend, some of whose GPU kernels do more work than a library's.
double modelled_seconds(const Signature& signature, const Cluster& cluster);

/// The same, unless the cluster holds a measurement of exactly this instruction.
double busy_seconds(const Signature& signature, const Cluster& cluster);

/// An all-reduce as serving engines do it: by a kernel of their own where that applies, else by
/// NCCL.
double engine_all_reduce_seconds(const Signature& signature, const Cluster& cluster);

/// The elapsed time of an instruction on the platform. The search and the simulator both base their
/// times on this.
double price_seconds(const Signature& signature, Platform platform);

/// The index of the outermost link that a communication instruction crosses.
int outermost_link(const Signature& signature, const Cluster& cluster);

/// The time for so many bytes to pass between a device and its host's memory.
double host_link_seconds(std::int64_t bytes, const DeviceSpec& device);

}  // namespace tp_plan
