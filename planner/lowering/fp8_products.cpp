#include "planner/lowering/fp8_products.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "planner/lowering/passes/fusion/layer_code.hpp"
#include "planner/weight_storage.hpp"
#include "program/fp8_product.hpp"

namespace tp_plan {
namespace {

bool is_still_packed(const Operand& operand) {
  return operand.layout.packed_bits > 0 && operand.layout.dtype != DType::Byte;
}

/// Whether the GEMM reads a weight as the rows that its bucket holds.
bool reads_stored_rows(const Kernel& gemm, const StageProgram& stage_program) {
  const Operand& weight = gemm.inputs[1];
  return weight.layout.packed_bits == info_of(DType::Fp8).stored_bits() &&
         std::get<MatmulOptions>(gemm.options).transpose_b &&
         stage_program.buffers[weight.ref.buffer].region == Region::Persistent;
}

bool is_runnable(const Kernel& kernel) {
  const auto* const options = std::get_if<MatmulOptions>(&kernel.options);
  const bool is_complete = kernel.kind == KernelKind::Matmul && kernel.outputs.size() == 2;
  return std::ranges::none_of(kernel.inputs, is_still_packed) &&
         (options == nullptr || !options->quantised || is_complete);
}

}  // namespace

void complete_fp8_products(Loop& loop, ProgramRecorder& emitter) {
  if (emitter.plan.workload.quantised != DType::Fp8) return;
  const Mesh& mesh = emitter.mesh;
  emitter.record_into(loop);
  for (Instruction& instruction : loop.instructions) {
    Kernel* const gemm = dense_kernel(instruction, KernelKind::Matmul);
    if (gemm == nullptr || gemm->outputs.size() > 1) continue;
    const auto& options = std::get<MatmulOptions>(gemm->options);
    if (options.quantised != DType::Fp8 || options.batch_dims > 0) continue;
    const MatmulSize size = matmul_size(largest_shard(gemm->inputs[0].layout, mesh),
                                        largest_shard(gemm->outputs[0].layout, mesh), options);
    const bool is_stored = reads_stored_rows(*gemm, emitter.stage_program);
    const bool is_ragged = !has_fp8_multiples({1, 1, size.n, is_stored ? size.k : 0}) ||
                           !divides_evenly(gemm->inputs[1].layout, mesh);
    if (is_stored) {
      gemm->inputs[1].layout.dtype = DType::Byte;
      BufferRef scale = gemm->inputs[1].ref;
      scale.offset = 0;
      gemm->inputs.push_back({scale, emitter.on_each_rank(DType::Fp32, {1})});
    }
    emitter.set_label(instruction.label);
    gemm->outputs.push_back(
        emitter.allocate_flat(DType::Byte, Fp8Workspace(size, is_stored, is_ragged).bytes));
  }
}

void check_fp8_products(const Plan& plan, const Program& program) {
  if (plan.workload.quantised != DType::Fp8) return;
  constexpr const char* kRemedy = "add --dtype bf16 to run the same sharding";
  if (!runs_own_gpu_kernels(plan) || !plan.cluster.device.computes_in(DType::Fp8))
    throw InputError(
        fmt::format("workload.dtype: the {} does not multiply in fp8", plan.cluster.device.name),
        kRemedy);
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const CountedInstruction& counted : counted_instructions(stage_program)) {
      const auto* const kernel = std::get_if<Kernel>(&counted.instruction->action);
      if (kernel == nullptr || is_runnable(*kernel)) continue;
      throw InputError(
          fmt::format("workload.dtype: {} in fp8 is priced, but no backend runs it. They run only "
                      "linear operators in fp8, and no experts",
                      counted.instruction->label),
          kRemedy);
    }
  }
}

}  // namespace tp_plan
