#include "core/arithmetic.hpp"
#include "planner/lowering/passes/fusion/rewrites.hpp"
#include "program/matmul_inputs.hpp"

namespace tp_plan {

void pad_logits(LayerCode& code) {
  constexpr std::int64_t kRowMultiple = 64;  // rows then start on lines of the L2 cache
  for (Loop* loop : code.loops) {
    for (Instruction& instruction : loop->instructions) {
      const Kernel* const gemm = dense_kernel(instruction, KernelKind::Matmul);
      if (gemm == nullptr) continue;
      const auto& options = std::get<MatmulOptions>(gemm->options);
      const Operand& rows = options.gradient_input == 0 ? gemm->inputs[0] : gemm->outputs[0];
      if (options.quantised || !is_half(rows.layout.dtype) || rows.layout.shape.size() != 3)
        continue;
      const std::int64_t classes = token_width(rows.layout, code.mesh);
      // With uneven shards, some ranks have one class less.
      const bool is_even = rows.layout.shape[2] % classes == 0;
      if ((tail_of(classes) > 0 || (!is_even && tail_of(classes - 1) > 0)) && code.can_stride(rows))
        code.move(rows, rows.ref, round_up(classes, kRowMultiple));
    }
  }
}

}  // namespace tp_plan
