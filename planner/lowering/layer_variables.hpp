#pragma once

#include <span>
#include <vector>

#include "core/index_map.hpp"
#include "planner/lowering/ops/operator_lowering.hpp"

namespace tp_plan {

/// The place among a block's operators of the last that saves anything for backward. PyTorch's
/// recomputation stops there.
std::size_t last_saving(const Block& block, const Graph& graph);

/// What an eager layer holds while it is recomputed, beyond what it saves. Its Python code has not
/// returned where recomputation stops, so its variables are still alive.
class LayerVariables {
 public:
  /// `ops` end with the operator at which recomputation stops. `calls` must outlive this.
  LayerVariables(std::span<const int> ops, const IndexMap<OperatorCall>& calls, Emitter& emitter);

  /// That operator only casts its operands, which it has been given anew. Returns what stays
  /// until the layer's backward pass has ended.
  std::vector<Operand> stop(OperatorCall& last) &&;

 private:
  [[nodiscard]] Operand copy_of(const Operand& operand) const;

  std::span<const int> ops_;
  const IndexMap<OperatorCall>& calls_;
  Emitter& emitter_;
  int last_norm_ = -1;
  std::vector<Operand> until_stop_;
  std::vector<Operand> until_end_;
};

}  // namespace tp_plan
