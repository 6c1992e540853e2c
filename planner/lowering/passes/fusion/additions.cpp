#include <algorithm>
#include <optional>

#include "core/arithmetic.hpp"
#include "planner/lowering/passes/fusion/rewrites.hpp"

namespace tp_plan {
namespace {

/// Whether the kernel overwrites its output with a result that lies as each of its inputs does.
bool maps_alike(const Kernel& kernel) {
  const Operand& result = kernel.outputs[0];
  return !result.accumulate && !result.later_half_below &&
         std::ranges::all_of(kernel.inputs, [&](const Operand& input) {
           return input.layout == result.layout && !input.ref.same_copy(result.ref) &&
                  !input.later_half_below;
         });
}

bool add_in_gemm(const Kernel& add, Instruction& before, const LayerCode& code) {
  Kernel* const gemm = dense_kernel(before, KernelKind::Matmul);
  if (gemm == nullptr) return false;
  auto& options = std::get<MatmulOptions>(gemm->options);
  Operand& result = gemm->outputs[0];
  const auto term = std::ranges::find(add.inputs, result.ref, &Operand::ref);
  if (term == add.inputs.end() || options.batch_dims > 0 || options.has_addend ||
      result.accumulate || code.plain_uses(result).size() != 2)
    return false;
  gemm->inputs.push_back(add.inputs[term == add.inputs.begin() ? 1 : 0]);
  options.has_addend = true;
  result = add.outputs[0];
  return true;
}

bool add_in_norm(const Kernel& add, Instruction& after) {
  Kernel* const norm = dense_kernel(after, KernelKind::Norm);
  const Operand& sum = add.outputs[0];
  if (norm == nullptr || norm->inputs[0].ref != sum.ref || norm->inputs[0].layout != sum.layout)
    return false;
  norm->inputs[0] = add.inputs[0];
  norm->inputs.push_back(add.inputs[1]);
  norm->outputs.push_back(sum);
  return true;
}

/// The copy at `position` starts a sum of gradients. If the next term is a norm's, that kernel now
/// reads the first term itself, and its position is returned.
std::optional<int> add_in_norm_backward(const Kernel& copy, Loop& loop, int position) {
  const Operand& total = copy.outputs[0];
  for (int later = position + 1; later < length(loop.instructions); ++later) {
    Kernel* const norm = dense_kernel(loop.instructions[later], KernelKind::NormBackward);
    if (norm == nullptr || norm->outputs[0].ref != total.ref) continue;
    if (!norm->outputs[0].accumulate || norm->outputs[0].layout != total.layout ||
        accessed_between(loop, position, later, total.ref, [](const Access&) { return true; }) ||
        written_between(loop, position, later, copy.inputs[0].ref))
      return std::nullopt;
    norm->inputs.push_back(copy.inputs[0]);
    norm->outputs[0].accumulate = false;
    return later;
  }
  return std::nullopt;
}

/// The position of the kernel that has taken over the work of the one at `position`, if any has.
std::optional<int> hand_over_addition(Loop& loop, int position, const LayerCode& code) {
  std::vector<Instruction>& all = loop.instructions;
  if (const Kernel* const copy = dense_kernel(all[position], KernelKind::Copy))
    return maps_alike(*copy) ? add_in_norm_backward(*copy, loop, position) : std::nullopt;
  const Kernel* const add = dense_kernel(all[position], KernelKind::Add);
  if (add == nullptr || !maps_alike(*add) ||
      !std::ranges::is_sorted(std::get<DimensionMap>(add->options)))
    return std::nullopt;
  if (position > 0 && add_in_gemm(*add, all[position - 1], code)) {
    add_label(all[position - 1], all[position]);
    return position - 1;
  }
  if (position + 1 == length(all) || !add_in_norm(*add, all[position + 1])) return std::nullopt;
  add_label(all[position + 1], all[position]);
  return position + 1;
}

}  // namespace

void fuse_additions(LayerCode& code) {
  for (Loop* loop : code.loops) {
    for (int position = 0; position < length(loop->instructions);) {
      if (const std::optional<int> heir = hand_over_addition(*loop, position, code)) {
        code.erase(*loop, position, *heir);
      } else {
        ++position;
      }
    }
  }
}

}  // namespace tp_plan
