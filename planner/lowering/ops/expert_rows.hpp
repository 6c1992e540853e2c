#pragma once

#include <memory>
#include <vector>

#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {

/// Emits kernels on the rows that a rank's experts hold, whose number is known only at run time.
struct ExpertRows {
  // Rows times each expert's matrix, their gradient, and the gradient of the matrices.
  static constexpr MatmulOptions kProject{0, 1, false, true};
  static constexpr MatmulOptions kProjectBack{0, 1, false, false};
  static constexpr MatmulOptions kOuterProduct{0, 1, true, false};

  Emitter& emitter;
  std::shared_ptr<const Routing> routing;
  DType dtype;
  Operand counts{};  // only where the kernels read them

  [[nodiscard]] Operand allocate(std::int64_t width) const {
    return emitter.allocate(emitter.on_each_rank(dtype, {routing->held_rows, width}));
  }
  /// Rows of features that expert-tp splits.
  [[nodiscard]] Operand allocate_inner(std::int64_t width) const {
    return emitter.allocate({dtype, {routing->held_rows, width}, {{}, {}, split_on(1)}, true});
  }

  void kernel(KernelKind kind, std::vector<Operand> inputs, std::vector<Operand> outputs,
              KernelOptions options) const {
    emitter.emit(Kernel{kind, std::move(inputs), std::move(outputs), std::move(options), routing});
  }

  void gemm(std::vector<Operand> inputs, const Operand& result, MatmulOptions options) const {
    if (routing->on_device) inputs.insert(inputs.begin() + 2, counts);
    kernel(routing->on_device ? KernelKind::ExpertMatmul : KernelKind::Matmul, std::move(inputs),
           {result}, options);
  }
};

}  // namespace tp_plan
