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

}  // namespace

StageMemory under_allocator(const Role& role, BytesByKind peak, int communicators,
                            const Cluster& cluster) {
  const DeviceSpec& device = cluster.device;
  const auto part = [&](Figure figure, std::int64_t bytes = 1) -> std::int64_t {
    return std::llround(figure_of(cluster, figure) * static_cast<double>(bytes));
  };
  peak[ordinal(MemoryKind::Workspace)] +=
      part(Figure::WorkspaceBytes) + part(Figure::LayerCopies, layer_weight_bytes(role));
  const std::int64_t allocated = std::accumulate(peak.begin(), peak.end(), std::int64_t{0});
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
