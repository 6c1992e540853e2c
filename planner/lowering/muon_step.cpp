#include "planner/lowering/muon_step.hpp"

#include <algorithm>
#include <cmath>

#include "planner/lowering/reshard.hpp"

// The momentum and the update work on a rank's shard of the flat bucket. Between them, every rank
// gathers each of its matrices whole and orthogonalises it, so all layouts give the same numbers.

namespace tp_plan {
namespace {

// A Newton-Schulz step is X ← aX + (bG + cG²)X with G = XXᵀ. These are torch.optim.Muon's values.
constexpr int kNewtonSchulzSteps = 5;
constexpr double kLinearTerm = 3.4445;
constexpr double kCubicTerm = -4.7750;
constexpr double kQuinticTerm = 2.0315;
/// The RMS of a typical update of AdamW. Muon's is scaled to it, so one learning rate serves both.
constexpr double kAdamWRms = 0.2;

/// PyTorch orthogonalises in bf16. The own backends do so only for a model in bf16: fp32 runs must
/// agree between layouts, and small gradients would vanish in fp16.
DType direction_dtype(const Emitter& emitter) {
  return emitter.traits.own_backend && emitter.plan.workload.dtype != DType::Bf16 ? DType::Fp32
                                                                                  : DType::Bf16;
}

/// A whole parameter as [matrices, outputs, inputs].
TensorLayout as_matrices(const TensorLayout& whole, int tensor, const Emitter& emitter) {
  if (whole.on_experts) return whole;
  const Use use = emitter.graph.tensors[tensor].uses[0];
  const Operator& op = emitter.graph.ops[use.op];
  std::int64_t inputs = 1;
  for (int dim = 0; dim < whole.shape.size(); ++dim) {
    const bool is_input = op.kind == OpKind::Linear
                              ? !op.rule.output.contains(op.rule.inputs[use.input][dim])
                              : dim + 1 == whole.shape.size();
    if (is_input) inputs *= whole.shape[dim];
  }
  return emitter.on_each_rank(whole.dtype, {1, element_count(whole.shape) / inputs, inputs});
}

/// Experts stay on their ranks of ep, as each is a matrix of its own.
Operand gather_matrix(const Operand& shard, Emitter& emitter) {
  if (!shard.layout.on_experts)
    return reshard(shard, Sharding::filled(emitter.mesh.axis_count(), {}), emitter);
  TensorLayout layout = shard.layout;
  layout.sharding[kExpertTpAxis] = {};
  if (emitter.mesh.expert_tp == 1) return {shard.ref, layout};
  const Group group = emitter.mesh.of_experts().group(axis_bit(kExpertTpAxis));
  const std::int64_t each = largest_shard_elements(shard.layout, emitter.mesh);
  const Operand packed = emitter.allocate_flat(layout.dtype, each * group.size());
  emitter.emit(Collective{CommKind::AllGather, group, layout.dtype, each, shard.ref, packed.ref});
  const Operand whole = emitter.allocate(layout);
  emitter.kernel(KernelKind::Unpack, {packed}, {whole}, PackOptions{group, shard.layout.sharding});
  return whole;
}

/// Returns the orthogonalised matrices, scaled to AdamW's RMS.
Operand orthogonalise(const Operand& matrices, Emitter& emitter) {
  const Shape& shape = matrices.layout.shape;
  const auto allocate = [&](DType dtype, std::int64_t rows, std::int64_t columns) {
    TensorLayout layout = matrices.layout;
    layout.dtype = dtype;
    layout.shape = {shape[0], rows, columns};
    return emitter.allocate(layout);
  };
  const auto plus_product = [&](const Operand& addend, double scale, const Operand& left,
                                const Operand& right) {
    const Operand sum = emitter.allocate(addend.layout);
    emitter.kernel(KernelKind::Copy, {addend}, {sum});
    emitter.kernel(KernelKind::Matmul, {left, right}, {accumulating(sum)},
                   MatmulOptions{1, 1, false, false, scale});
    return sum;
  };
  // The buffer holds `factor` times X. Each step leaves out its multiplication by a, which saves a
  // kernel, and so the factor starts out with all of them.
  const auto [side, longer] = std::minmax(shape[1], shape[2]);
  double factor = kAdamWRms * std::sqrt(longer) * std::pow(kLinearTerm, kNewtonSchulzSteps);
  Operand x = emitter.allocate(matrices.layout);
  emitter.kernel(KernelKind::MuonNormalise, {matrices}, {x, allocate(DType::Fp32, shape[1], 1)},
                 ScaleOptions{factor});
  const bool is_tall = shape[1] > shape[2];  // then XᵀX is the smaller product
  for (int step = 0; step < kNewtonSchulzSteps; ++step, factor /= kLinearTerm) {
    const Operand gram = allocate(x.layout.dtype, side, side);
    emitter.kernel(KernelKind::Matmul, {x, x}, {gram},
                   MatmulOptions{1, 1, is_tall, !is_tall, kCubicTerm / (factor * factor)});
    const Operand polynomial =
        plus_product(gram, kQuinticTerm / (kCubicTerm * kCubicTerm), gram, gram);
    x = plus_product(x, 1 / kLinearTerm, is_tall ? x : polynomial, is_tall ? polynomial : x);
  }
  return x;
}

}  // namespace

void lower_muon_update(const ParameterBucket& bucket, const Operand& squared_norm,
                       Emitter& emitter) {
  const DType dtype = direction_dtype(emitter);
  const Operand directions = emitter.allocate(bucket.whole(dtype));
  const Operand own = bucket.own_part(directions);
  emitter.kernel(
      KernelKind::MuonMomentum, {squared_norm},
      {accumulating(bucket.own_part(bucket.gradient)), accumulating(bucket.moments[0]), own});
  if (own.layout.shape[0] < bucket.elements)
    emitter.emit(Collective{CommKind::AllGather, group_along({bucket.zero_group}), dtype,
                            own.layout.shape[0], own.ref, directions.ref});
  for (const BucketMember& member : bucket.members) {
    TensorLayout layout = emitter.value_layout(member.tensor, member.sharding);
    layout.dtype = dtype;
    layout.packed_bits = 0;
    const Operand shard = member_view(member, directions, layout);
    const Operand whole = gather_matrix(shard, emitter);
    const Operand result =
        orthogonalise({whole.ref, as_matrices(whole.layout, member.tensor, emitter)}, emitter);
    emitter.kernel(KernelKind::Copy, {{result.ref, whole.layout}}, {shard});
  }
  std::vector outputs = {accumulating(bucket.master)};
  if (bucket.weight.ref.buffer != bucket.master.ref.buffer)
    outputs.push_back(bucket.own_part(bucket.weight));
  emitter.kernel(KernelKind::MuonUpdate, {own, squared_norm}, std::move(outputs));
}

}  // namespace tp_plan
