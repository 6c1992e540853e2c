#pragma once

#include "backend/cpu/thread_pool.hpp"
#include "backend/runtime/kernel_call.hpp"

namespace tp_plan::cpu {

/// Runs any Matmul. A GPU's Program has some with an addend, and some in fp8, whose operands are
/// rounded here as the GPU rounds them.
void fused_matmul(const KernelCall& call, ThreadPool& pool);

}  // namespace tp_plan::cpu
