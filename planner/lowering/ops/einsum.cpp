#include "planner/lowering/ops/einsum.hpp"

namespace tp_plan {
namespace {

/// The factors of `ordered` that are also in `with`. Of those, it keeps the ones in `other` if
/// `in_other` is true, and the rest if it is false.
Dims common(const Dims& ordered, const Dims& with, const Dims& other, bool in_other) {
  Dims kept;
  for (const int factor : ordered) {
    if (with.contains(factor) && other.contains(factor) == in_other) kept.push_back(factor);
  }
  return kept;
}

DimensionMap positions_in(const Dims& source, const Dims& order) {
  DimensionMap map;
  for (const int factor : order) map.push_back(source.index_of(factor));
  return map;
}

Operand allocate_in_order(const Factored& like, const Dims& order, Emitter& emitter) {
  const TensorLayout& old = like.operand.layout;
  TensorLayout layout{old.dtype, {}, old.sharding};
  for (const int dim : positions_in(like.factors, order)) layout.shape.push_back(old.shape[dim]);
  for (Placement& placement : layout.sharding) {
    if (placement.kind == PlacementKind::Split)
      placement = split_on(order.index_of(like.factors[placement.dim]));
  }
  return emitter.allocate(layout);
}

/// Brings `input` into the `plain` order, unless it lies in that or the `transposed` one, and says
/// whether it is left transposed.
bool make_readable(Factored& input, const Dims& plain, const Dims& transposed, Emitter& emitter) {
  if (input.factors == plain) return false;
  if (input.factors == transposed) return true;
  const Operand permuted = allocate_in_order(input, plain, emitter);
  emitter.kernel(KernelKind::Permute, {input.operand}, {permuted},
                 positions_in(input.factors, plain));
  input = {permuted, plain};
  return false;
}

}  // namespace

void lower_gemm(Factored a, Factored b, const Factored& result, const GemmLoweringOptions& options,
                Emitter& emitter) {
  const Dims batch = common(result.factors, a.factors, b.factors, true);
  Dims m = common(result.factors, a.factors, b.factors, false);
  Dims n = common(result.factors, b.factors, a.factors, false);
  const bool swaps = result.factors != batch + m + n && result.factors == batch + n + m;
  const int place_of_a = swaps ? 1 : 0;
  if (swaps) {
    std::swap(a, b);
    std::swap(m, n);
  }
  const Dims k = common(a.factors, b.factors, result.factors, false);
  const bool transpose_a = make_readable(a, batch + m + k, batch + k + m, emitter);
  const bool transpose_b = make_readable(b, batch + k + n, batch + n + k, emitter);

  const Dims order = batch + m + n;
  const Operand written =
      order == result.factors ? result.operand : allocate_in_order(result, order, emitter);
  int joint_side = n.contains(options.joint.factor) ? 1 : 2;
  if (m.contains(options.joint.factor)) joint_side = 0;
  std::vector inputs = {a.operand, b.operand};
  if (options.bias) inputs.push_back(*options.bias);
  emitter.kernel(KernelKind::Matmul, std::move(inputs), {written},
                 MatmulOptions{batch.size(), m.size(), transpose_a, transpose_b, options.scale,
                               options.quantised, options.joint.share, joint_side,
                               options.a_is_gradient ? place_of_a : -1});
  if (order != result.factors) {
    emitter.kernel(KernelKind::Permute, {written}, {result.operand},
                   positions_in(order, result.factors));
  }
}

}  // namespace tp_plan
