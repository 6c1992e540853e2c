#include "planner/lowering/buckets.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/arithmetic.hpp"
#include "planner/fast_settings.hpp"
#include "planner/lowering/mixed_precision.hpp"
#include "planner/lowering/reshard.hpp"
#include "planner/lowering/sibling_parameters.hpp"
#include "planner/lowering/trained_state.hpp"
#include "planner/weight_storage.hpp"

namespace tp_plan {
namespace {

/// Keeps members and shards aligned like buffers, for every dtype of two bytes or more.
constexpr std::int64_t kAlignedElements = kBufferAlignment / 2;

/// The forward FLOPs that use the bucket's weights: two for each parameter and token. The tokens
/// are those of one micro-batch, or of pp micro-batches with an interleaved schedule, which runs
/// that many through a chunk in a row.
float pass_flops(const ParameterBucket& bucket, bool of_experts, const Plan& plan) {
  const Layout& layout = plan.layout;
  const Graph& graph = plan.graph;
  double tokens = static_cast<double>(plan.micro_batch() * plan.workload.seq_len) / layout.cp;
  if (of_experts) {
    const Tensor& matrix = graph.tensors[bucket.members.front().tensor];
    tokens *=
        static_cast<double>(graph.ops[matrix.uses[0].op].as<ExpertsAttributes>().routing.top_k) *
        layout.ep * layout.expert_tp / layout.tp() /
        static_cast<double>(graph.dims[matrix.dims[0]].size);
  }
  if (layout.interleaves()) tokens *= layout.pp;
  return static_cast<float>(2 * tokens * static_cast<double>(bucket.elements));
}

/// Whether the bucket is mostly matrices that another framework multiplies in a quantised type.
bool has_quantised_gemms(const ParameterBucket& bucket, const Emitter& emitter) {
  return !emitter.traits.own_backend && !emitter.plan.workload.inference &&
         std::ranges::any_of(bucket.members, [&](const BucketMember& member) {
           return weight_storage(emitter.plan, member.tensor).gemm_dtype.has_value();
         });
}

/// The host's work for an exchange in which each matrix is cut into a tensor for each rank.
void wait_for_lists(const ParameterBucket& bucket, Emitter& emitter) {
  if (bucket.zero_group.size == 1 || emitter.plan.layout.zero > emitter.traits.lists_up_to_zero)
    return;
  const auto matrices = std::ranges::count_if(bucket.members, [&](const BucketMember& member) {
    return emitter.graph.tensors[member.tensor].dims.size() > 1;
  });
  emitter.stall(StallCause::List, matrices * bucket.zero_group.size);
}

void lay_out_members(ParameterBucket& bucket, const BucketKind& kind, const Emitter& emitter) {
  constexpr std::int64_t kSiblingAlignment = 16;  // bytes, which the fast GEMM kernels need
  const bool is_own = runs_own_gpu_kernels(emitter.plan);
  if (is_own) group_siblings(bucket.members, emitter.graph);
  // Matrices in fp8 share one scale, with which their bucket starts.
  if (is_own && kind.packed && emitter.plan.workload.quantised == DType::Fp8)
    bucket.elements = sizeof(float);
  int previous = -1;
  for (BucketMember& member : bucket.members) {
    const bool joins =
        is_own && previous >= 0 && are_siblings(emitter.graph, previous, member.tensor);
    previous = member.tensor;
    member.start = round_up(bucket.elements,
                            joins ? kSiblingAlignment / (kind.packed ? 1 : 2) : kAlignedElements);
    const TensorLayout own = emitter.value_layout(member.tensor, member.sharding);
    Shape shard = largest_shard(own, emitter.mesh);
    if (kind.of_experts && emitter.traits.shards_whole_experts && shard[0] > bucket.zero_group.size)
      shard[0] = round_up(shard[0], std::int64_t{bucket.zero_group.size});
    const std::int64_t elements = element_count(shard);
    bucket.elements = member.start + (kind.packed ? own.bytes_of(elements) : elements);
  }
}

/// Gives a bucket that has been laid out its buffers.
struct BucketAllocation {
  ParameterBucket& bucket;
  const BucketKind& kind;
  const Emitter& emitter;
  const AllocatePersistent& allocate;
  OnHost on_host;

  [[nodiscard]] TensorLayout flat(DType dtype, int sharded_from) const {
    const int parts = bucket.zero >= sharded_from ? bucket.zero_group.size : 1;
    return {dtype, {bucket.elements / parts}, as_stored(kind.sharding)};
  }
  [[nodiscard]] Operand add(const TensorLayout& layout, MemoryKind use, bool is_offloaded) const {
    return allocate(layout, use, is_offloaded ? Region::Host : Region::Persistent);
  }
  /// Memory of another framework that no instruction names.
  void add_unnamed(double bytes, MemoryKind use, bool is_offloaded) const {
    if (bytes > 0)
      static_cast<void>(
          add(emitter.on_each_rank(DType::Byte, {std::llround(bytes)}), use, is_offloaded));
  }

  /// Whether these are tied weights that FSDP keeps gathered for the whole step. The bucket's own
  /// weights and gradients are then the gathered ones, in 16 bits.
  [[nodiscard]] bool stays_gathered() const {
    return emitter.traits.fp32_parameters && emitter.plan.layout.zero == 3 &&
           emitter.graph.tensors[bucket.members.front().tensor].block < 0;
  }
  void add_tied_shard() const {
    if (stays_gathered())
      add_unnamed(2.0 * static_cast<double>(bucket.elements) / bucket.zero_group.size,
                  MemoryKind::Weights, on_host.master);
  }

  /// Transformer Engine keeps quantised weights by rows and by columns. With fp8 weights, those two
  /// copies take the place of the 16-bit one.
  void add_quantised_copies() const {
    const Plan& plan = emitter.plan;
    if (!emitter.traits.keeps_quantised || kind.packed || !has_quantised_gemms(bucket, emitter) ||
        has_fp8_weights(plan))
      return;
    add_unnamed(2.0 * info_of(plan.workload.precision()).stored_bits() / 8 *
                    static_cast<double>(bucket.weight.layout.shape[0]),
                MemoryKind::Weights, on_host.weight);
  }

  void add_frozen() const {
    const DType dtype = emitter.plan.workload.dtype;
    bucket.master = bucket.weight =
        add(flat(kind.packed ? DType::Byte : dtype, 3), MemoryKind::Weights, on_host.weight);
    const Tensor& first = emitter.graph.tensors[bucket.members.front().tensor];
    const auto elements = static_cast<double>(bucket.elements);
    if (is_seen_in_fp32(emitter.plan, bucket.members.front().tensor))
      add_unnamed(2 * static_cast<double>(bucket.weight.layout.shape[0]), MemoryKind::Weights,
                  on_host.weight);
    // Only the packed elements are sharded or offloaded. Their scales stay whole on each device.
    if (kind.packed && first.quantised && emitter.traits.dequantises && bucket.zero == 3) {
      const double bits = first.quantised->bits;
      const double elsewhere = on_host.weight ? 1 : 1 - (1.0 / bucket.zero_group.size);
      add_unnamed(elements * elsewhere * (1 - (std::floor(bits) / bits)), MemoryKind::Weights,
                  false);
    }
    if (!emitter.traits.fp32_frozen_weights || !is_half(dtype)) return;
    // The framework keeps an fp32 shard of frozen weights. Under ZeRO 3 that replaces the 16-bit
    // shard, so only the other half of its bytes is added.
    const std::int64_t shard = bucket.elements / bucket.zero_group.size;
    add_unnamed((bucket.zero == 3 ? 2.0 : 4.0) * static_cast<double>(shard), MemoryKind::Weights,
                on_host.weight);
  }

  void add_trained(bool drops_copies) const {
    const Plan& plan = emitter.plan;
    const DType dtype = plan.workload.dtype;
    const TrainedState state(plan.graph, plan.workload, emitter.traits,
                             plan.graph.tensors[bucket.members.front().tensor]);
    bucket.master = bucket.weight =
        add(flat(kind.packed ? DType::Byte : dtype, 3), MemoryKind::Weights, on_host.weight);
    bucket.gradient = add(flat(stays_gathered() ? dtype : state.gradient, 2), MemoryKind::Gradients,
                          on_host.gradient);
    if (stays_gathered() && plan.layout.micro_batches > 1)
      static_cast<void>(add(flat(state.gradient, 1), MemoryKind::Gradients, on_host.master));
    bucket.master.layout = flat(DType::Fp32, 1);
    TensorLayout moment = flat(state.optimizer.moment_dtype, 1);
    moment.shape[0] = state.optimizer.moment_length(moment.shape[0]);
    for (int index = 0; index < state.optimizer.moments; ++index)
      bucket.moments.push_back(add(moment, MemoryKind::Optimizer, on_host.moments));
    if (!emitter.traits.own_backend) add_target_state(state);
    // Where the framework has no lasting 16-bit weights, those allocated above stand for half of
    // the fp32 master, and the other half is added here. The host's cores cannot update weights
    // that stay on the device, so they need a copy even without master weights.
    const bool is_other_half =
        state.is_fp32_parameter || (emitter.traits.casts_weights && drops_copies);
    const bool needs_copy = on_host.master && !on_host.weight && !emitter.traits.own_backend;
    if (state.has_master || needs_copy) {
      bucket.master = add(flat(state.has_master && !is_other_half ? DType::Fp32 : dtype, 1),
                          MemoryKind::Optimizer, on_host.master);
    } else {
      bucket.master = bucket.own_part(bucket.weight);
    }
  }

  /// The extra state that another framework keeps for trained parameters.
  void add_target_state(const TrainedState& state) const {
    const Target& target = emitter.plan.target;
    const auto whole = static_cast<double>(bucket.weight.layout.shape[0]);
    const auto shard = static_cast<double>(bucket.master.layout.shape[0]);
    bucket.pass_flops = pass_flops(bucket, kind.of_experts, emitter.plan);
    add_unnamed((target[Coefficient::WholeStateBytes] * whole) +
                    (target[Coefficient::ShardedStateBytes] * shard),
                MemoryKind::Optimizer, on_host.master);
    if (target.traits.buckets_gradients && emitter.plan.layout.replicas() > 1)
      add_unnamed(whole * static_cast<double>(bytes_per_element(state.gradient)),
                  MemoryKind::Gradients, false);
    // With adapters, the reference model is the same one with those switched off.
    if (emitter.plan.workload.has_reference &&
        !emitter.graph.tensors[bucket.members.front().tensor].is_adapter)
      add_unnamed(whole * static_cast<double>(bytes_per_element(emitter.plan.workload.dtype)),
                  MemoryKind::Weights, bucket.weight.ref.on_host);
    // The host's optimizer reads gradients in the type of its master weights.
    if (target.traits.offloads_gradients && on_host.master && state.has_master)
      add_unnamed(shard * sizeof(float), MemoryKind::Gradients, true);
  }
};

}  // namespace

Operand ParameterBucket::own_part(Operand operand) const {
  const std::int64_t shard = master.layout.shape[0];
  if (operand.layout.shape[0] == shard) return operand;
  operand.layout.shape[0] = shard;
  operand.ref.shard_bytes = shard * bytes_per_element(operand.layout.dtype);
  operand.ref.shards = zero_group;
  return operand;
}

BucketKind bucket_kind(const Plan& plan, int index, const Sharding& sharding) {
  const Tensor& tensor = plan.graph.tensors[index];
  Sharding kind = sharding;
  for (Placement& placement : kind) {
    // In a flat array the split dimension no longer matters. Any shard is just values that other
    // ranks lack, which Partial stands for here.
    if (tensor.of_experts || placement.kind == PlacementKind::Split ||
        placement.kind == PlacementKind::Single)
      placement = {PlacementKind::Partial};
  }
  // FSDP's unit holds all of a layer's parameters, split or whole.
  if (plan.target->traits.wraps_module && plan.layout.tp() > 1)
    kind[kind.size() - 1] = {PlacementKind::Partial};
  return {kind, tensor.of_experts, tensor.frozen, weight_storage(plan, index).packed_bits > 0,
          tensor.frozen ? Optimizer::AdamW : optimizer_of(plan.graph, plan.workload, tensor)};
}

int acting_zero(int zero, const Layout& layout, const Traits& traits) {
  // FSDP keeps weights and gradients whole while micro-batches pass through a pipeline.
  if (layout.pp > 1 && !traits.shards_in_pipeline) return std::min(zero, 1);
  // A framework that defers its gradients keeps them whole until the last micro-batch, so its ZeRO
  // 2 acts like ZeRO 1.
  return zero == 2 && traits.defers_gradients && layout.micro_batches > 1 ? 1 : zero;
}

ParameterBucket allocate_bucket(std::vector<BucketMember> members, int zero, const Emitter& emitter,
                                const AllocatePersistent& allocate) {
  const Layout& layout = emitter.plan.layout;
  const BucketKind kind =
      bucket_kind(emitter.plan, members.front().tensor, members.front().sharding);
  ParameterBucket bucket{std::move(members),
                         0,
                         zero,
                         !kind.frozen,
                         layout.zero_group(kind.of_experts),
                         layout.across_zero_groups(kind.of_experts),
                         kind.optimizer};
  bucket.zero = acting_zero(zero, layout, emitter.traits);
  // FSDP drops its 16-bit copies after use, also of experts that only one rank has.
  const bool drops_copies = bucket.zero == 3;
  if (bucket.zero_group.size == 1 || (kind.frozen && zero < 3)) bucket.zero = 0;
  // What is on the host passes through a layer's scratch memory as a shard of ZeRO does, even if
  // the rank has all of it.
  const OnHost on_host(emitter.plan.workload, emitter.traits,
                       emitter.graph.tensors[bucket.members.front().tensor]);
  if (on_host.gradient && bucket.trained) bucket.zero = std::max(bucket.zero, 2);
  if (on_host.weight) bucket.zero = 3;
  bucket.summed_axes = axes_with(kind.sharding, {PlacementKind::Replicated}) &
                       ~(axis_bit(layout.first_tp_axis()) - 1);
  lay_out_members(bucket, kind, emitter);
  bucket.elements = round_up(bucket.elements, kAlignedElements * bucket.zero_group.size);
  const BucketAllocation allocation{bucket, kind, emitter, allocate, on_host};
  allocation.add_tied_shard();
  if (bucket.trained) {
    allocation.add_trained(drops_copies);
  } else {
    allocation.add_frozen();
  }
  allocation.add_quantised_copies();
  return bucket;
}

Operand member_view(const BucketMember& member, const Operand& whole, const TensorLayout& layout) {
  BufferRef ref = whole.ref;
  ref.offset += member.start * bytes_per_element(whole.layout.dtype);
  return {ref, layout};
}

void lower_weight_gather(const ParameterBucket& bucket, const Operand& whole, Emitter& emitter) {
  Operand own = bucket.own_part(bucket.weight);
  if (own.ref.on_host) {
    const BufferRef stored = std::exchange(own, bucket.own_part(whole)).ref;
    emitter.emit(
        host_copy(stored, own.ref, own.layout.bytes_of(own.layout.shape[0]), Purpose::Layers));
  }
  if (bucket.zero_group.size == 1) return;
  // Blocks of mxfp8 run along either side of a matrix, so it is gathered in 16 bits and cast then.
  const bool is_fp8 = emitter.plan.workload.precision() == DType::Fp8 &&
                      has_fp8_weights(emitter.plan) && has_quantised_gemms(bucket, emitter) &&
                      own.layout.dtype != DType::Byte;
  wait_for_lists(bucket, emitter);
  Collective gather{CommKind::AllGather,
                    group_along({bucket.zero_group}),
                    is_fp8 ? DType::Fp8 : own.layout.dtype,
                    own.layout.shape[0],
                    own.ref,
                    whole.ref};
  gather.usage = bucket.zero == 3 || emitter.traits.wraps_module
                     ? Usage{Purpose::Layers}
                     : Usage{Purpose::Gradients, bucket.pass_flops};
  emitter.emit(gather);
}

void lower_gradient_scatter(const ParameterBucket& bucket, const Operand& whole, Emitter& emitter) {
  const Operand own = bucket.own_part(whole);
  Collective scatter{CommKind::ReduceScatter,
                     group_along({bucket.zero_group}),
                     own.layout.dtype,
                     own.layout.shape[0],
                     whole.ref,
                     own.ref};
  scatter.usage = bucket.zero >= 2 || emitter.traits.wraps_module ? Usage{Purpose::Layers}
                                                                  : bucket.reduction_usage();
  if (bucket.zero == 3) wait_for_lists(bucket, emitter);
  if (bucket.zero_group.size > 1) emitter.emit(scatter);
  if (emitter.traits.wraps_module && bucket.zero >= 2 && bucket.across_zero_groups.size > 1)
    lower_all_reduce(own, own, group_along({bucket.across_zero_groups}), Reduction::Sum, emitter,
                     {Purpose::Layers});
  if (bucket.gradient.ref.on_host && !emitter.traits.own_backend) {
    // A framework copies the shard beside the next layer's work, and adds it up on the host.
    emitter.emit(host_copy(own.ref, bucket.gradient.ref, own.layout.bytes_of(own.layout.shape[0]),
                           Purpose::Layers));
  } else if (whole.ref != bucket.gradient.ref) {
    emitter.kernel(KernelKind::Copy, {own}, {accumulating(bucket.gradient)});
  }
}

}  // namespace tp_plan
