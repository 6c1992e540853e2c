#include "planner/lowering/buckets.hpp"

#include "core/arithmetic.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// Keeps members and shards aligned as buffers are, in every type.
constexpr std::int64_t kAlignedElements = kBufferAlignment / 2;

/// 8-bit moments have an fp32 scale for each block of this many.
constexpr std::int64_t kQuantisedBlock = 256;

std::vector<Operand> allocate_moments(Optimizer optimizer, TensorLayout layout,
                                      const AllocatePersistent& allocate) {
  if (optimizer == Optimizer::Sgd) return {};
  if (optimizer == Optimizer::Adam8Bit) {
    layout.dtype = DType::Fp8;
    layout.shape[0] += 4 * ceil_div(layout.shape[0], kQuantisedBlock);
  }
  return {allocate(layout, MemoryKind::Optimizer), allocate(layout, MemoryKind::Optimizer)};
}

}  // namespace

Operand ParameterBucket::own_part(Operand operand) const {
  const std::int64_t shard = master.layout.shape[0];
  if (operand.layout.shape[0] == shard) return operand;
  operand.layout.shape[0] = shard;
  operand.ref.shard_bytes = shard * bytes_per_element(operand.layout.dtype);
  operand.ref.shards = zero_group;
  return operand;
}

BucketKind bucket_kind(const Plan& plan, int index, const Sharding& home) {
  const Tensor& tensor = plan.graph.tensors[index];
  Sharding kind = home;
  for (Placement& placement : kind) {
    // As a flat array, a shard is just values that other ranks lack.
    if (tensor.of_experts || placement.spread == Spread::Split ||
        placement.spread == Spread::Single)
      placement = {Spread::Partial};
  }
  return {kind, tensor.of_experts, tensor.frozen, weight_storage(plan, index).packed_bits > 0};
}

ParameterBucket allocate_bucket(std::vector<BucketMember> members, int zero, const Sink& sink,
                                const AllocatePersistent& allocate) {
  const Layout& layout = sink.plan.layout;
  const BucketKind kind = bucket_kind(sink.plan, members.front().tensor, members.front().home);
  ParameterBucket bucket{std::move(members),
                         0,
                         zero,
                         !kind.frozen,
                         layout.zero_group(kind.of_experts),
                         layout.across_zero_groups(kind.of_experts)};
  if (bucket.zero_group.size == 1 || (kind.frozen && zero < 3)) bucket.zero = 0;
  bucket.summed_axes =
      axes_with(kind.sharding, {Spread::Replicated}) & ~(axis_bit(layout.first_tp_axis()) - 1);
  for (BucketMember& member : bucket.members) {
    member.start = bucket.elements;
    const TensorLayout own = sink.value_layout(member.tensor, member.home);
    const std::int64_t elements = element_count(largest_shard(own, sink.mesh));
    bucket.elements += round_up(kind.packed ? own.bytes_of(elements) : elements, kAlignedElements);
  }
  bucket.elements = round_up(bucket.elements, kAlignedElements * bucket.zero_group.size);
  const auto flat = [&](DType dtype, int sharded_from) {
    const int parts = bucket.zero >= sharded_from ? bucket.zero_group.size : 1;
    return TensorLayout{dtype, {bucket.elements / parts}, as_stored(kind.sharding)};
  };
  const Workload& workload = sink.plan.workload;
  bucket.master = bucket.weight =
      allocate(flat(kind.packed ? DType::Fp8 : workload.dtype, 3), MemoryKind::Weights);
  if (!bucket.trained) return bucket;
  bucket.gradient = allocate(flat(DType::Fp32, 2), MemoryKind::Gradients);
  bucket.master.layout = flat(DType::Fp32, 1);
  bucket.moments = allocate_moments(workload.optimizer, bucket.master.layout, allocate);
  bucket.master = is_half(workload.dtype) ? allocate(bucket.master.layout, MemoryKind::Optimizer)
                                          : bucket.own_part(bucket.weight);
  return bucket;
}

Operand member_view(const BucketMember& member, const Operand& whole, const TensorLayout& layout) {
  BufferRef ref = whole.ref;
  ref.offset += member.start * bytes_per_element(whole.layout.dtype);
  return {ref, layout};
}

void lower_weight_gather(const ParameterBucket& bucket, const Operand& whole, Sink& sink) {
  const Operand own = bucket.own_part(bucket.weight);
  sink.emit(Collective{CommKind::AllGather, group_along({bucket.zero_group}), own.layout.dtype,
                       own.layout.shape[0], own.ref, whole.ref});
}

void lower_gradient_scatter(const ParameterBucket& bucket, const Operand& whole, Sink& sink) {
  const Operand own = bucket.own_part(whole);
  sink.emit(Collective{CommKind::ReduceScatter, group_along({bucket.zero_group}), DType::Fp32,
                       own.layout.shape[0], whole.ref, own.ref});
  if (whole.ref != bucket.gradient.ref)
    sink.kernel(KernelKind::Copy, {own}, {accumulating(bucket.gradient)});
}

}  // namespace tp_plan
