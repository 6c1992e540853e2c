#pragma once

#include <cstdint>

#include "cost/signature.hpp"

// Where this project's CUDA kernels do other work than a library's would. The sizes that say so
// stand only in the signatures of plans that those kernels run.

namespace tp_plan {

/// Adds those sizes to a kernel's signature. A GEMM with a bias gets a flag. Some other kernels get
/// two sizes: their launches, and the number of indices that are scanned in order. Attention to a
/// KV cache gets its own traffic.
void add_own_sizes(const Kernel& kernel, const Mesh& mesh, Signature& signature);

/// The workspace that cuDNN asks for on the GPUs where it needs most. All but Hopper and the B200
/// sum dQ in a second buffer.
std::int64_t own_fused_workspace_bytes(const AttentionSize& size, bool backward);

/// Whether a kernel of this kind has those two sizes.
bool has_launches_in_sizes(KernelKind kind);

}  // namespace tp_plan
