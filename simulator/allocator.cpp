#include "simulator/allocator.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/target.hpp"

namespace tp_plan {
namespace {

/// Blocks that another stream has used are freed late.
bool communicates_in_layers(const Role& role) {
  return std::ranges::any_of(counted_steps(role), [](const CountedStep& counted) {
    const auto* collective = std::get_if<Collective>(&counted.step->action);
    return collective != nullptr && collective->usage.purpose == Purpose::Tensor &&
           counted.body->phase == Phase::Forward;
  });
}

std::int64_t largest_passing_bytes(const Role& role) {
  std::int64_t largest = 0;
  for (const Buffer& buffer : role.buffers) {
    if (buffer.region != Region::Persistent) largest = std::max(largest, buffer.bytes);
  }
  return largest;
}

/// Of the layer with the most trained weights that are no experts'. A table is no such layer.
std::int64_t layer_weight_bytes(const Role& role) {
  constexpr std::size_t kLeastMatrices = 3;
  std::int64_t largest = 0;
  for (const BucketEntry& bucket : role.buckets) {
    if (bucket.gradient && bucket.parameters.size() >= kLeastMatrices &&
        !bucket.parameters[0].layout.on_experts)
      largest = std::max(largest, bucket.weight.layout.bytes_of(bucket.elements));
  }
  return largest;
}

/// The tokens that pass a layer in one prefill: the rows of a norm's result. 0 in training.
std::int64_t prefill_tokens(const Role& role) {
  for (const CountedStep& counted : counted_steps(role)) {
    const auto* kernel = std::get_if<Kernel>(&counted.step->action);
    if (counted.body->pass != Pass::Prefill || kernel == nullptr ||
        kernel->kind != KernelKind::Norm)
      continue;
    const Operand& result = kernel->outputs[0];
    return role.buffers[result.ref.buffer].bytes /
           result.layout.bytes_of(result.layout.shape.back());
  }
  return 0;
}

BytesByKind persistent_by_kind(const Role& role) {
  BytesByKind bytes{};
  for (const Buffer& buffer : role.buffers) {
    if (buffer.region == Region::Persistent)
      bytes[ordinal(buffer.kind)] += buffer.bytes * buffer.copies;
  }
  return bytes;
}

/// The Program reads a prompt in one piece, which takes as long as reading it in chunks.
void keep_one_chunk(const Role& role, const Cluster& cluster, BytesByKind& peak) {
  const double share = live_prompt_share(cluster, prefill_tokens(role));
  const BytesByKind lasting = persistent_by_kind(role);
  for (const MemoryKind kind : {MemoryKind::Activations, MemoryKind::Workspace}) {
    std::int64_t& bytes = peak[ordinal(kind)];
    bytes -= std::llround((1 - share) * static_cast<double>(bytes - lasting[ordinal(kind)]));
  }
}

/// What the gradients take while an update widens them all at once, at so many bytes each. A shard
/// is first copied into one piece. Under ZeRO 3 they take turns in small groups, and this is 0.
std::int64_t widened_gradient_bytes(const Role& role, double each) {
  double bytes = 0;
  for (const BucketEntry& bucket : role.buckets) {
    if (each == 0 || !bucket.gradient || bucket.weight.layout.shape[0] < bucket.elements) continue;
    const std::int64_t own = bucket.master.layout.shape[0];
    const auto narrow = static_cast<double>(bytes_per_element(bucket.weight.layout.dtype));
    bytes += static_cast<double>(own * role.buffers[bucket.master.ref.buffer].copies) *
             ((narrow < each ? each : 0) + ((own < bucket.elements ? 2 : 1) * narrow));
  }
  return std::llround(bytes);
}

std::int64_t sum_of(const BytesByKind& bytes) {
  return std::accumulate(bytes.begin(), bytes.end(), std::int64_t{0});
}

}  // namespace

StageMemory under_allocator(const Role& role, BytesByKind peak, int communicators,
                            const Cluster& cluster) {
  const DeviceSpec& device = cluster.device;
  const auto part = [&](Figure figure, std::int64_t bytes = 1) -> std::int64_t {
    return std::llround(figure_of(cluster, figure) * static_cast<double>(bytes));
  };
  if (cluster.target->traits.reads_in_chunks) keep_one_chunk(role, cluster, peak);
  if (const std::int64_t widened =
          widened_gradient_bytes(role, figure_of(cluster, Figure::UpdateBytes));
      widened > 0) {
    BytesByKind in_update = persistent_by_kind(role);
    in_update[ordinal(MemoryKind::Gradients)] = widened;
    if (sum_of(in_update) > sum_of(peak)) peak = in_update;
  }
  peak[ordinal(MemoryKind::Workspace)] +=
      part(Figure::WorkspaceBytes) + part(Figure::LayerCopies, layer_weight_bytes(role));
  const std::int64_t allocated = sum_of(peak);
  const std::int64_t passing = allocated - role.persistent_bytes;
  const std::int64_t largest = largest_passing_bytes(role);
  const std::int64_t held = allocated + part(Figure::Fragmentation, passing);
  const std::int64_t outside =
      device.context_bytes + part(Figure::ContextBytes) +
      part(Figure::Communicators, communicators * device.communicator_bytes);
  const std::int64_t headroom =
      part(Figure::HeadroomShare, passing) + part(Figure::HeadroomLargest, largest);
  const std::int64_t room = device.memory_bytes - held - outside;
  if (headroom > room)
    return {allocated, held + headroom, held + headroom + outside, peak, device.memory_bytes};
  const std::int64_t cached =
      std::min(room, part(Figure::CachedShare, allocated) + part(Figure::CachedLargest, largest) +
                         (communicates_in_layers(role) ? part(Figure::CachedUnderTp, passing) : 0));
  return {allocated, held + cached, held + cached + outside, peak, device.memory_bytes,
          cached,    headroom};
}

}  // namespace tp_plan
