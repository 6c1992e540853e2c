#include <algorithm>

#include "core/arithmetic.hpp"
#include "planner/lowering/passes/fusion/rewrites.hpp"

namespace tp_plan {
namespace {

bool rotates_columns_in_place(const Kernel* kernel) {
  return kernel != nullptr && kernel->inputs[0].ref == kernel->outputs[0].ref &&
         kernel->inputs[0].layout.token_stride > 0;
}

}  // namespace

void rotate_in_place(LayerCode& code) {
  for (Loop* loop : code.loops) {
    for (Instruction& instruction : loop->instructions) {
      const Kernel* const rotary = dense_kernel(instruction, KernelKind::Rotary);
      if (rotary == nullptr) continue;
      const Operand& input = rotary->inputs[0];
      const Operand& output = rotary->outputs[0];
      const std::vector<LayerCode::OperandUse> uses = code.plain_uses(input);
      if (!uses.empty() && uses.back().kernel == rotary &&
          std::ranges::count(uses, false, &LayerCode::OperandUse::is_output) == 1 &&
          !output.accumulate && output.layout == input.layout && !code.plain_uses(output).empty())
        code.move(output, input.ref, 0);
    }
  }
}

void join_rotations(LayerCode& code) {
  for (Loop* loop : code.loops) {
    for (int position = length(loop->instructions) - 1; position > 0; --position) {
      Instruction& earlier = loop->instructions[position - 1];
      Kernel* const first = dense_kernel(earlier, KernelKind::Rotary);
      const Kernel* const second = dense_kernel(loop->instructions[position], KernelKind::Rotary);
      if (!rotates_columns_in_place(first) || !rotates_columns_in_place(second)) continue;
      const auto [left, right] =
          std::minmax(first->inputs[0], second->inputs[0],
                      [](const Operand& one, const Operand& other) { return one.ref < other.ref; });
      const std::int64_t head = left.layout.shape.back();
      if (!follows_in_token(left, right, code.mesh) || right.layout.shape.back() != head ||
          first->inputs[1].ref != second->inputs[1].ref ||
          std::get<RotaryOptions>(first->options) != std::get<RotaryOptions>(second->options))
        continue;
      const std::int64_t width =
          token_width(left.layout, code.mesh) + token_width(right.layout, code.mesh);
      first->inputs[0] = first->outputs[0] = as_columns(left, {width / head, head});
      add_label(earlier, loop->instructions[position]);
      code.erase(*loop, position, position - 1);
    }
  }
}

}  // namespace tp_plan
