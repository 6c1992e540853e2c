#include "planner/lowering/layer_variables.hpp"

#include <algorithm>

#include "planner/lowering/eager_gemms.hpp"
#include "planner/lowering/framework_memory.hpp"

namespace tp_plan {

std::size_t last_saving(const Block& block, const Graph& graph) {
  const bool is_traced = !graph.module.empty();
  for (std::size_t place = block.ops.size() - 1; place > 0; --place) {
    const Operator& op = graph.ops[block.ops[place]];
    // Dropout saves its mask once the operator before it has run.
    if (is_traced && op.dropout > 0 && !op.attends()) return place + 1;
    const bool saves = op.rule.keeps_output || std::ranges::count(op.rule.keeps_input, true) > 0;
    if (is_traced ? saves : op.kind != OpKind::Add) return place;
  }
  return 0;
}

LayerVariables::LayerVariables(std::span<const int> ops, const IndexMap<OperatorCall>& calls,
                               Emitter& emitter)
    : ops_(ops), calls_(calls), emitter_(emitter) {
  const Graph& graph = emitter.graph;
  const Operator& last = graph.ops[ops.back()];
  for (const int index : ops) {
    const Operator& op = graph.ops[index];
    if (!op.is_norm()) continue;
    last_norm_ = index;
    // An eager norm saves an fp32 copy, for half of which the Program counts the input. The layer's
    // own input stays as well.
    const OperatorCall& norm = calls.at(index);
    if (op.kind == OpKind::RmsNorm && op.inputs[0] == graph.blocks[last.block].input && norm.held &&
        norm.inputs[0].layout.dtype != DType::Fp32)
      until_end_.push_back(copy_of(norm.inputs[0]));
  }
  if (last_norm_ >= 0) until_stop_.push_back(copy_of(calls.at(last_norm_).inputs[0]));
  // Backward has scaled an adapter's gradient before it needs anything that was saved.
  if (last.kind == OpKind::Linear && graph.tensors[last.inputs[1]].is_adapter)
    until_stop_.push_back(copy_of(calls.at(ops.back()).output));
}

Operand LayerVariables::copy_of(const Operand& operand) const {
  return occupy(static_cast<double>(largest_shard_bytes(operand.layout, emitter_.mesh)), emitter_);
}

std::vector<Operand> LayerVariables::stop(OperatorCall& last) && {
  const Operator& op = emitter_.graph.ops[last.op];
  if (op.kind == OpKind::Linear) {
    until_stop_.push_back(last.inputs[0]);
    cast_operands(last, emitter_);
    // The adapted module's own result waits for the adapter's.
    if (emitter_.graph.tensors[op.inputs[1]].is_adapter)
      until_stop_.push_back(copy_of(last.output));
  }
  for (const Operand& each : calls_.at(ops_[ops_.size() - 2]).temporaries)
    until_stop_.push_back(each);
  if (last_norm_ >= 0 && last_norm_ != last.op) until_stop_.push_back(calls_.at(last_norm_).output);
  emitter_.emit(Reservation{.keeps = std::move(until_stop_)});
  return std::move(until_end_);
}

}  // namespace tp_plan
