#pragma once

#include <memory>
#include <vector>

#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {

/// Emits kernels on the rows that a rank's experts hold, whose number is known only at run time.
class ExpertRows {
 public:
  // Rows times each expert's matrix, their gradient, and the gradient of the matrices.
  static constexpr MatmulOptions kProject{0, 1, false, true};
  static constexpr MatmulOptions kProjectBack{0, 1, false, false};
  static constexpr MatmulOptions kOuterProduct{0, 1, true, false};

  /// A grouped product is one kernel for all experts, which reads their counts itself. The host may
  /// still read them for the other instructions.
  ExpertRows(Emitter& emitter, std::shared_ptr<const Routing> routing, DType dtype,
             bool is_grouped);

  /// Rows of features that expert-tp splits.
  static TensorLayout inner_layout(const Routing& routing, DType dtype, std::int64_t width) {
    return {dtype, {routing.held_rows, width}, {{}, {}, split_on(1)}, true};
  }
  [[nodiscard]] Operand allocate(std::int64_t width) const {
    return emitter.allocate(emitter.on_each_rank(dtype_, {routing_->held_rows, width}));
  }
  [[nodiscard]] Operand allocate_inner(std::int64_t width) const {
    return emitter.allocate(inner_layout(*routing_, dtype_, width));
  }

  void elementwise(KernelKind kind, std::vector<Operand> inputs, std::vector<Operand> outputs,
                   KernelOptions options) const;
  void gemm(std::vector<Operand> inputs, const Operand& result, MatmulOptions options) const;
  /// Adds up each expert's rows.
  void sum(const Operand& rows, const Operand& sums) const;

  Emitter& emitter;

 private:
  [[nodiscard]] Operand counts() const;

  std::shared_ptr<const Routing> routing_;
  std::shared_ptr<const Routing> grouped_;  // null if each expert has a launch of its own
  DType dtype_;
};

/// Whether the native backend's grouped kernel multiplies rows by these matrices of the first
/// projection sooner than cuBLAS does, one expert after another. cuBLAS has the higher rate, so it
/// wins where each expert has work for the whole GPU.
bool is_faster_grouped(const Routing& routing, const Operand& matrices, DType dtype,
                       const Emitter& emitter);

}  // namespace tp_plan
