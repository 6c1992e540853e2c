#include "planner/lowering/optimizer_step.hpp"

#include "planner/lowering/muon_step.hpp"
#include "planner/lowering/reshard.hpp"

namespace tp_plan {
namespace {

/// Whether all ranks take part in summing the gradient norm. Without experts, one ZeRO group holds
/// every gradient exactly once, and is enough. With experts all ranks take part, and each copy of a
/// gradient is weighted by one over the number of copies.
bool sums_norm_over_all(const Emitter& emitter) { return emitter.graph.has_experts(); }

void sum_over(const InlineVector<RankStride, kMaxAxes>& strides, const Operand& value,
              Emitter& emitter, const Usage& usage = {}) {
  const Group group = group_along(strides);
  if (group.size() > 1) lower_all_reduce(value, value, group, Reduction::Sum, emitter, usage);
}

void lower_elementwise_update(const ParameterBucket& bucket, const Operand& squared_norm,
                              Emitter& emitter) {
  std::vector outputs = {accumulating(bucket.own_part(bucket.gradient))};
  for (const Operand& moment : bucket.moments) outputs.push_back(accumulating(moment));
  outputs.push_back(accumulating(bucket.master));
  if (bucket.weight.ref.buffer != bucket.master.ref.buffer)
    outputs.push_back(bucket.own_part(bucket.weight));
  emitter.kernel(info_of(bucket.optimizer).kernel, {squared_norm}, std::move(outputs),
                 bucket.decays ? KernelOptions{} : ScaleOptions{0});
}

}  // namespace

TensorLayout squared_norm_layout(const Emitter& emitter) {
  Sharding sharding = Sharding::filled(emitter.mesh.axis_count(), {PlacementKind::Partial});
  std::fill_n(sharding.begin(), emitter.plan.layout.first_tp_axis(),
              Placement{PlacementKind::Identical});
  return {DType::Fp32, {}, sharding};
}

void lower_sum_in_place(const Operand& value, Emitter& emitter) {
  sum_over(emitter.mesh.group(axes_with(value.layout.sharding, {PlacementKind::Partial})).strides,
           value, emitter);
}

void lower_gradient_reduction(const ParameterBucket& bucket, Emitter& emitter) {
  if (bucket.zero == 1) lower_gradient_scatter(bucket, bucket.gradient, emitter);
  const auto strides = emitter.mesh.group(bucket.summed_axes).strides +
                       InlineVector<RankStride, kMaxAxes>{bucket.across_zero_groups};
  const Operand own = bucket.own_part(bucket.gradient);
  if (!own.ref.on_host || group_along(strides).size() == 1) {
    sum_over(strides, own, emitter,
             emitter.traits.wraps_module ? Usage{Purpose::Layers} : bucket.reduction_usage());
    return;
  }
  // Collectives work on the device's memory.
  const Operand fetched = emitter.allocate(own.layout);
  const std::int64_t bytes = own.layout.bytes_of(own.layout.shape[0]);
  emitter.emit(host_copy(own.ref, fetched.ref, bytes, Purpose::Gradients));
  sum_over(strides, fetched, emitter, bucket.reduction_usage());
  emitter.emit(host_copy(fetched.ref, own.ref, bytes, Purpose::Gradients));
}

void lower_tied_sum(const ParameterBucket& bucket, int stage, const std::vector<int>& holders,
                    Emitter& emitter) {
  const Layout& layout = emitter.plan.layout;
  const Operand own = bucket.own_part(bucket.gradient);
  if (holders.size() > 2) sum_over({layout.stages()}, own, emitter);
  if (holders.size() != 2) return;
  // Both stages add the same two terms, so their copies stay bitwise equal.
  const Peer peer = layout.peer_in_stage(stage, holders[holders[0] == stage ? 1 : 0]);
  const Operand theirs = emitter.allocate(own.layout);
  const std::int64_t bytes = largest_shard_bytes(own.layout, emitter.mesh);
  emitter.emit(Transfer{
      Message{peer, own.ref, bytes}, Message{peer, theirs.ref, bytes}, {Purpose::Gradients}});
  emitter.kernel(KernelKind::Copy, {theirs}, {accumulating(own)});
}

void lower_square_sum(const ParameterBucket& bucket, const Operand& squared_norm,
                      Emitter& emitter) {
  emitter.kernel(
      KernelKind::SquareSum, {bucket.own_part(bucket.gradient)}, {accumulating(squared_norm)},
      ScaleOptions{sums_norm_over_all(emitter) ? 1.0 / bucket.across_zero_groups.size : 1});
}

void lower_norm_sum(const Operand& squared_norm, Emitter& emitter) {
  const Layout& layout = emitter.plan.layout;
  const RankStride others =
      sums_norm_over_all(emitter) ? layout.across_zero_groups() : RankStride{};
  sum_over({layout.stages(), others, layout.zero_group(), {layout.tp(), 1}}, squared_norm, emitter);
}

void lower_update(const ParameterBucket& bucket, const Operand& squared_norm, Emitter& emitter) {
  if (bucket.optimizer == Optimizer::Muon) {
    lower_muon_update(bucket, squared_norm, emitter);
  } else {
    lower_elementwise_update(bucket, squared_norm, emitter);
  }
  if (emitter.traits.wraps_module) return;
  if (bucket.zero == 1 || bucket.zero == 2) lower_weight_gather(bucket, bucket.weight, emitter);
  if (bucket.zero == 1)
    emitter.kernel(KernelKind::Zero, {}, {bucket.gradient});  // clears the other ranks' shards too
}

}  // namespace tp_plan
