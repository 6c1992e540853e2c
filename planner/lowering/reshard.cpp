#include "planner/lowering/reshard.hpp"

#include <algorithm>
#include <bit>

#include "cost/price.hpp"

namespace tp_plan {
namespace {

/// Factors a group into its members within one node, and a group with one member from each node.
std::optional<std::pair<Group, Group>> split_at_nodes(const Group& group, const Cluster& cluster) {
  const auto node =
      std::ranges::find_if(cluster.links, [](const Link& link) { return link.devices > 1; });
  if (node == cluster.links.end() || cluster.spans_all(*node)) return std::nullopt;
  Group inside;
  Group across;
  for (const RankStride& axis : group.strides) {
    const int extent = axis.size * axis.stride;
    if (axis.stride % node->devices == 0) {
      across.strides.push_back(axis);
    } else if (node->devices % extent == 0) {
      inside.strides.push_back(axis);
    } else if (node->devices % axis.stride == 0 && extent % node->devices == 0) {
      across.strides.push_back({extent / node->devices, node->devices});
      inside.strides.push_back({node->devices / axis.stride, axis.stride});
    } else {
      return std::nullopt;  // nodes hold unequal parts of the group
    }
  }
  if (inside.strides.empty() || across.strides.empty()) return std::nullopt;
  return std::pair{inside, across};
}

/// Whether a rank's `whole` shard is already laid out as its chunks in rank order, so that it needs
/// no packing.
bool is_rank_major(const Shape& whole, const Shape& chunk) {
  int dim = 0;
  while (dim < whole.size() && whole[dim] == 1) ++dim;
  return dim < whole.size() &&
         whole.slice(dim + 1, whole.size()) == chunk.slice(dim + 1, chunk.size());
}

/// A collective that cuts its source into chunks, or builds its result from them, or both.
void lower_chunked(const Hop& hop, CommKind kind, const Operand& from, const Operand& into,
                   Emitter& emitter) {
  const Shape from_shard = largest_shard(from.layout, emitter.mesh);
  const Shape into_shard = largest_shard(into.layout, emitter.mesh);
  Shape chunk = from_shard;
  for (int dim = 0; dim < chunk.size(); ++dim) chunk[dim] = std::min(chunk[dim], into_shard[dim]);
  const bool even =
      divides_evenly(from.layout, emitter.mesh) && divides_evenly(into.layout, emitter.mesh);
  const Group group = emitter.mesh.group(hop.axes);
  const DType dtype = from.layout.dtype;
  Collective collective{kind, group, dtype, element_count(chunk), from.ref, into.ref};
  const std::int64_t packed_elements = collective.chunk_elements * group.size();

  if (collective.source_bytes() > collective.chunk_bytes() &&
      !(even && is_rank_major(from_shard, chunk))) {
    const Operand packed = emitter.allocate_flat(dtype, packed_elements);
    emitter.kernel(KernelKind::Pack, {from}, {packed}, PackOptions{group, into.layout.sharding});
    collective.source = packed.ref;
  }
  if (collective.destination_bytes() == collective.chunk_bytes() ||
      (even && is_rank_major(into_shard, chunk))) {
    emitter.emit(collective);
    return;
  }
  const Operand packed = emitter.allocate_flat(dtype, packed_elements);
  collective.destination = packed.ref;
  emitter.emit(collective);
  emitter.kernel(KernelKind::Unpack, {packed}, {into}, PackOptions{group, from.layout.sharding});
}

}  // namespace

void lower_all_reduce(const Operand& from, const Operand& into, const Group& group,
                      Reduction reduction, Emitter& emitter, const Usage& usage) {
  const DType dtype = from.layout.dtype;
  const std::int64_t elements = largest_shard_elements(from.layout, emitter.mesh);
  Collective flat{CommKind::AllReduce, group, dtype, elements, from.ref, into.ref, reduction};
  flat.usage = usage;
  const Cluster& cluster = emitter.plan.cluster;
  const auto levels = split_at_nodes(flat.group, cluster);
  if (!emitter.traits.own_backend || !levels || elements % levels->first.size() != 0) {
    emitter.emit(flat);
    return;
  }
  const std::int64_t share = elements / levels->first.size();
  const auto in_two_levels = [&](BufferRef part) {
    return std::array{
        Collective{CommKind::ReduceScatter, levels->first, dtype, share, from.ref, part, reduction},
        Collective{CommKind::AllReduce, levels->second, dtype, share, part, part, reduction},
        Collective{CommKind::AllGather, levels->first, dtype, share, part, into.ref}};
  };
  const auto price = [&](const Collective& collective) {
    const Platform platform = emitter.plan.platform();
    return price_seconds(signature_of(collective, emitter.mesh, platform), platform);
  };
  double two_level_s = 0;
  for (const Collective& each : in_two_levels({})) two_level_s += price(each);
  if (two_level_s >= price(flat) && !emitter.options.force_two_level) {
    emitter.emit(flat);
    return;
  }
  for (const Collective& each : in_two_levels(emitter.allocate_flat(dtype, share).ref))
    emitter.emit(each);
}

void lower_hop(const Hop& hop, const Operand& from, const Operand& into, Emitter& emitter) {
  if (!hop.communication) {
    emitter.kernel(KernelKind::Copy, {from}, {into});
    return;
  }
  const CommKind kind = *hop.communication;
  if (kind == CommKind::AllReduce) {
    lower_all_reduce(from, into, emitter.mesh.group(hop.axes), Reduction::Sum, emitter);
  } else if (kind == CommKind::Broadcast || kind == CommKind::Reduce) {
    emitter.emit(Collective{kind, emitter.mesh.group(hop.axes), from.layout.dtype,
                            largest_shard_elements(from.layout, emitter.mesh), from.ref, into.ref});
  } else if (kind == CommKind::SendReceive) {
    const int axis = std::countr_zero(hop.axes);
    const Peer peer{emitter.mesh.stride_of(axis), emitter.mesh.stride_of(axis + 1)};
    const std::int64_t bytes = largest_shard_bytes(from.layout, emitter.mesh);
    emitter.emit(Transfer{Message{peer, from.ref, bytes}, Message{peer, into.ref, bytes}});
  } else {
    lower_chunked(hop, kind, from, into, emitter);
  }
}

void lower_reshard(const Operand& from, const Operand& into, Emitter& emitter) {
  const Sharding& goal = into.layout.sharding;
  for (Operand current = from; current.layout.sharding != goal;) {
    const Hop hop = next_hop(current.layout.sharding, goal, emitter.mesh);
    const Operand next = hop.result == goal
                             ? into
                             : emitter.allocate({from.layout.dtype, from.layout.shape, hop.result});
    lower_hop(hop, current, next, emitter);
    current = next;
  }
}

Operand reshard(const Operand& from, const Sharding& to, Emitter& emitter) {
  const Sharding stored = as_stored(to);
  if (from.layout.sharding == stored) return accumulating(from, false);
  const Operand into = emitter.allocate({from.layout.dtype, from.layout.shape, stored});
  emitter.convert(accumulating(from, false), into);
  return into;
}

}  // namespace tp_plan
