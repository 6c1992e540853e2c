#pragma once

#include <functional>
#include <vector>

#include "planner/lowering/emitter.hpp"
#include "program/program.hpp"

// Parameters lie back to back in buckets, which are reduced, sharded and updated as flat arrays.

namespace tp_plan {

struct BucketMember {
  int tensor = 0;
  Sharding sharding;
  std::int64_t start = 0;  // in elements
};

struct ParameterBucket {
  std::vector<BucketMember> members{};
  std::int64_t elements = 0;  // on each tp rank, padded so that ZeRO's shards are equal
  int zero = 0;
  bool trained = true;  // if false, only `weight` is allocated, and `master` refers to it
  RankStride zero_group{};
  RankStride across_zero_groups{};
  Optimizer optimizer = Optimizer::AdamW;
  AxisSet summed_axes = 0;  // the tp axes over which the gradients are partial sums

  // `gradient` covers the whole bucket up to ZeRO 1, and `weight` does up to ZeRO 2. Otherwise each
  // operand is this rank's shard.
  Operand weight{};
  Operand gradient{};
  Operand master{};
  std::vector<Operand> moments{};
  /// The FLOPs of a forward pass, which another framework can overlap the bucket's traffic with.
  float pass_flops = 0;
  bool decays = true;

  /// This rank's shard of an operand that is the whole bucket, or is that shard already.
  [[nodiscard]] Operand own_part(Operand operand) const;
  [[nodiscard]] Usage reduction_usage() const { return {Purpose::Gradients, 2 * pass_flops}; }
  [[nodiscard]] TensorLayout whole(DType dtype) const {
    return {dtype, {elements}, master.layout.sharding};
  }
};

/// Parameters can share a bucket if they are replicated over the same tp axes, and sum their
/// gradients over the same axes.
struct BucketKind {
  Sharding sharding;
  bool of_experts = false;
  bool frozen = false;
  bool packed = false;  // quantised weights; the bucket's elements are then bytes
  Optimizer optimizer = Optimizer::AdamW;

  friend auto operator<=>(const BucketKind&, const BucketKind&) = default;
};
BucketKind bucket_kind(const Plan& plan, int index, const Sharding& sharding);

/// The stage of ZeRO whose memory a target has if it is asked for `zero`.
int acting_zero(int zero, const Layout& layout, const Traits& traits);

using AllocatePersistent = std::function<Operand(const TensorLayout&, MemoryKind, Region)>;

/// Allocates a bucket's weights, gradients and optimizer state. All members must have the same
/// BucketKind.
ParameterBucket allocate_bucket(std::vector<BucketMember> members, int zero, const Emitter& emitter,
                                const AllocatePersistent& allocate);

/// A member's place in `whole`, which holds the bucket's weights or gradients.
Operand member_view(const BucketMember& member, const Operand& whole, const TensorLayout& layout);

/// Brings the whole weights into `whole`, from the host and from the other ranks of ZeRO's group.
void lower_weight_gather(const ParameterBucket& bucket, const Operand& whole, Emitter& emitter);
/// Reduce-scatters the gradients in `whole` over the ZeRO group, into each rank's shard. From ZeRO
/// 2 on this happens for every micro-batch.
void lower_gradient_scatter(const ParameterBucket& bucket, const Operand& whole, Emitter& emitter);

}  // namespace tp_plan
