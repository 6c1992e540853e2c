#include "cost/price.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

constexpr double kTile = 128;            // rows and columns of a GPU product's tile
constexpr double kTensorCoreDepth = 16;  // the contraction is padded to this
constexpr double kAttentionRamp =
    490;  // sequence length at which fused attention has half its rate

double size_at(const Signature& signature, int index) {
  return static_cast<double>(signature.sizes[index]);
}

/// The products of experts differ in size, so they cannot be one batch.
std::int64_t matmul_launches(const Signature& signature) {
  return signature.sizes.size() > 5 ? signature.sizes[0] : 1;
}

/// A product of few rows gets thin tiles and a split contraction, which leave no wave empty but
/// reuse little.
double thin_waste(double rows) {
  constexpr double kThinTile = 16;
  constexpr double kSlowdown = 3;
  return kSlowdown * std::ceil(rows / kThinTile) * kThinTile / rows;
}

/// Work done over work wanted: tiles overhang the edges, and the last wave is part empty.
double matmul_waste(const Signature& signature, const DeviceSpec& device) {
  const double together = size_at(signature, 0) / static_cast<double>(matmul_launches(signature));
  const double m = size_at(signature, 1);
  const double n = size_at(signature, 2);
  const double k = size_at(signature, 3);
  // Libraries answer a product of few tiles with smaller ones, at some cost in reuse.
  double least = m <= kTile / 2 ? thin_waste(m) : INFINITY;
  for (const auto& [side, slowdown] : {std::pair{kTile, 1.0}, std::pair{kTile / 2, 1.5}}) {
    const double tiles = together * std::ceil(m / side) * std::ceil(n / side);
    const double slots = std::ceil(tiles / device.multiprocessors) * device.multiprocessors;
    least = std::min(least, slots * side * side * slowdown / (together * m * n));
  }
  return least * std::ceil(k / kTensorCoreDepth) * kTensorCoreDepth / k;
}

double shape_waste(KernelKind kind, const Signature& signature, const DeviceSpec& device) {
  if (device.multiprocessors == 0 || is_tiled_attention(kind)) return 1;
  if (reads_cache(kind)) return thin_waste(size_at(signature, 3));
  return is_attention(kind) ? 1 + (kAttentionRamp / size_at(signature, 1))
                            : matmul_waste(signature, device);
}

double kernel_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device) {
  const KernelRates& rates = device.rates(kind);
  const double memory_s =
      static_cast<double>(signature.bytes) / (device.memory_bandwidth * rates.memory_efficiency);
  const double flops = kernel_flops(signature);
  if (flops == 0) return rates.latency_s + memory_s;
  const double compute_s = flops * shape_waste(kind, signature, device) /
                           (device.peak_flops[ordinal(signature.dtype)] * rates.compute_efficiency *
                            device.sustained_share);
  std::int64_t launches = kind == KernelKind::Matmul ? matmul_launches(signature) : 1;
  if (kind == KernelKind::CachedAttention) launches = 3;  // two products and a softmax
  if (is_tiled_attention(kind))
    launches = tiled_launches(signature.sizes[1], is_attention_backward(kind));
  return (static_cast<double>(launches) * rates.latency_s) + std::max(compute_s, memory_s) +
         (device.exposed_share * std::min(compute_s, memory_s));
}

/// Levels work at the same time, so the slowest sets the pace; their hops add up.
double communication_seconds(CommKind kind, const Signature& signature, const Cluster& cluster) {
  const int top = outermost_link(signature, cluster);
  const auto ranks = static_cast<double>(signature.sizes.back());
  const bool rooted = kind == CommKind::Gather || kind == CommKind::Scatter;
  const bool tree =
      kind == CommKind::AllReduce || kind == CommKind::Broadcast || kind == CommKind::Reduce;
  double latency_s = cluster.links[top].latency_s;
  double transfer_s = 0;
  double inner = 1;  // members that the level below has joined
  for (int level = 0; level <= top; ++level) {
    const Link& link = cluster.links[level];
    const double members = level == top ? ranks : size_at(signature, level);
    if (members <= inner) continue;
    const double fan = members / inner;
    // Beyond the node, a ring has a hop for each further node, whichever level it crosses.
    const double nodes_below = level == 0 ? 1 : inner / std::min(inner, size_at(signature, 0));
    const double hops = tree && level > 0 ? std::ceil(std::log2(fan)) : (fan - 1) * nodes_below;
    latency_s += link.hop_latency_s * hops * (kind == CommKind::AllReduce ? 2 : 1);
    // Rings leave a domain over the links of all its members; direct messages use only their own.
    const double bytes = kind == CommKind::AllToAll || rooted
                             ? static_cast<double>(signature.bytes) * (members - inner) / ranks
                             : wire_bytes(signature) / inner;
    const double group_share = 1 - ((1 - link.pair_share) * std::min(1.0, 2 / fan));
    transfer_s =
        std::max(transfer_s, bytes / (link.bandwidth * link.efficiency(kind) * group_share));
    inner = members;
  }
  return latency_s + transfer_s;
}

}  // namespace

double kernel_flops(const Signature& signature) {
  const auto* kind = std::get_if<KernelKind>(&signature.kind);
  if (kind == nullptr || (!is_product(*kind) && !is_attention(*kind) && !reads_cache(*kind)))
    return 0;
  const double first_four =
      size_at(signature, 0) * size_at(signature, 1) * size_at(signature, 2) * size_at(signature, 3);
  if (is_product(*kind)) return 2 * first_four;
  if (reads_cache(*kind)) return 4 * first_four * size_at(signature, 4);
  const bool causal = signature.sizes[5] != 0;
  const std::int64_t reach = signature.sizes[7];
  const double keys =
      (is_tiled_attention(*kind) ? tiled_keys : visible_keys)(signature.sizes[1], causal, reach);
  const double products = is_attention_backward(*kind) ? 5 : 2;  // backward redoes the scores
  return products * 2 * first_four * size_at(signature, 4) * keys;
}

int outermost_link(const Signature& signature, const Cluster& cluster) {
  return std::min(signature.sizes.size(), length(cluster.links)) - 1;
}

double modelled_seconds(const Signature& signature, const Cluster& cluster) {
  if (const auto* kind = std::get_if<KernelKind>(&signature.kind)) {
    return kernel_seconds(*kind, signature, cluster.device);
  }
  return communication_seconds(std::get<CommKind>(signature.kind), signature, cluster);
}

double engine_all_reduce_seconds(const Signature& signature, const Cluster& cluster) {
  return modelled_seconds(signature, cluster);
}

double busy_seconds(const Signature& signature, const Cluster& cluster) {
  const auto measured = cluster.timings.find(signature);
  return measured != cluster.timings.end() ? measured->second
                                           : modelled_seconds(signature, cluster);
}

}  // namespace tp_plan
