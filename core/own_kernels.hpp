#pragma once

#include <cstdint>

#include "core/signature.hpp"

// Where this project's CUDA kernels do other work than a library's would. The sizes that say so
// stand only in the signatures of plans that those kernels run.

namespace tp_plan {

/// Among a product's transpositions: its bias is first written to the result, by another kernel.
constexpr std::int64_t kBiasComesFirst = 4;

/// Gives such a kernel two sizes: its launches, and the indices that a warp looks through in turn.
void add_own_sizes(const Kernel& kernel, const Mesh& mesh, Signature& signature);

/// Whether a kernel of this kind has those two sizes.
bool has_launches_in_sizes(KernelKind kind);

}  // namespace tp_plan
