#include "cost/kernel_price.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"
#include "program/kernel_sizes.hpp"

// The constants describe how libraries cut up work, and are the same on every GPU. They were
// chosen from the residuals of published timings; a GPU's own rates are fitted on top of them.

namespace tp_plan {
namespace {

constexpr double kTensorCoreSide = 16;

double padded(double size, double multiple) { return std::ceil(size / multiple) * multiple; }

/// The work done divided by the useful work. Tiles overhang the edges of the result, and the last
/// wave of tiles leaves some multiprocessors idle.
double gemm_waste(const GemmSizes& sizes, double weight_share, const DeviceSpec& device) {
  struct Tile {
    double rows, columns, slowdown;  // a smaller tile reuses less data, and so is slower
  };
  // The thinnest tile is bound by moving the weights, of which packed ones take only a share.
  const std::array<Tile, 3> tiles_of_result = {
      {{128, 128, 1}, {64, 64, 1.3}, {16, 64, std::clamp(4 * weight_share, 1.0, 4.0)}}};
  // The cost of filling a tile's pipeline and storing its result, expressed as extra depth k.
  constexpr double kTileOverhead = 60;
  // Idle multiprocessors count only in part, because libraries have more tile shapes than these and
  // use split-K on deep GEMMs.
  constexpr double kIdleShare = 0.5;
  constexpr double kDeepestIdle = 1200;
  const double together = static_cast<double>(sizes.batch) / static_cast<double>(sizes.launches());
  const auto m = static_cast<double>(sizes.m);
  const auto n = static_cast<double>(sizes.n);
  const auto k = static_cast<double>(sizes.k);
  const double depth = padded(k, kTensorCoreSide) + kTileOverhead;
  const double idle_depth = std::min(kIdleShare * k, kDeepestIdle);
  double least = INFINITY;
  for (const auto& [rows, columns, slowdown] : tiles_of_result) {
    const double tiles = together * std::ceil(m / rows) * std::ceil(n / columns);
    const double idle = padded(tiles, device.multiprocessors) - tiles;
    least = std::min(least, ((tiles * depth) + (idle * idle_depth)) * rows * columns * slowdown);
  }
  return least / (together * m * n * k);
}

/// The fast tensor-core kernels need every row of an operand to start at a multiple of 16 bytes.
/// A side that only counts rows may have any size.
bool is_misaligned(const GemmSizes& sizes, DType dtype) {
  if (dtype == DType::Fp32) return false;
  const auto is_off = [](std::int64_t side) { return side % 8 != 0; };
  return is_off(sizes.n) || is_off(sizes.transpose_a ? sizes.m : sizes.k) ||
         (sizes.transpose_b && is_off(sizes.k));
}

/// The slowdown of fused attention relative to a head size of 128, for which rates are stated. The
/// softmax costs the same for each score whatever the head size, and faster tensor cores hide less
/// of it.
double head_waste(KernelKind kind, const Signature& signature, const DeviceSpec& device) {
  constexpr double kUsualHead = 128;
  // The softmax's cost in head features, for each FLOP/s of one multiprocessor's peak.
  constexpr double kSoftmaxFeaturesPerFlop = 1e-11;
  const double softmax = kSoftmaxFeaturesPerFlop * device.peak_flops[ordinal(signature.dtype)] /
                         device.multiprocessors;
  const auto head = static_cast<double>(AttentionSizes::of(signature.sizes).head_size);
  const double waste = (1 + (softmax / head)) / (1 + (softmax / kUsualHead));
  // Backward gains nothing from wider heads, as it runs out of registers.
  return is_attention_backward(kind) ? std::max(1.0, waste) : waste;
}

/// Each tile of queries pays for its start and for the mask's diagonal, and at the end some
/// multiprocessors wait for the longest tiles.
double fused_waste(const AttentionSizes& sizes, const DeviceSpec& device) {
  constexpr double kQueries = 128;
  constexpr double kStartKeys = 60;
  constexpr double kDiagonalKeys = 70;
  constexpr double kTailShare = 0.42;
  const auto seq = static_cast<double>(sizes.seq);
  const double keys = visible_keys(sizes.seq, sizes.causal, sizes.reach);
  const double heads = sizes.heads();
  const double tiles = heads * std::ceil(seq / kQueries);
  const double busy = tiles * (keys + kStartKeys + (sizes.causal ? kDiagonalKeys : 0));
  const double idle = kTailShare * device.multiprocessors * std::min(seq, 2 * keys);
  return (busy + idle) * kQueries / (heads * seq * keys);
}

/// The work done divided by the useful work, in attention to a KV cache. The queries of a group are
/// the rows of a thin GEMM, and each KV head has a fixed start-up cost.
double cache_waste(KernelKind kind, const AttentionSizes& sizes) {
  constexpr double kThinSlowdown = 3;
  constexpr double kStartKeys = 370;
  const auto group = static_cast<double>(sizes.group);
  const double rows = padded(group, kTensorCoreSide);
  if (kind == KernelKind::CachedAttention) return kThinSlowdown * rows / group;
  return std::max(rows, kThinSlowdown * kTensorCoreSide) / group *
         (1 + (kStartKeys / static_cast<double>(sizes.seq)));
}

/// The parts of a kernel's time.
struct KernelTime {
  double launches = 1;
  double compute_s = 0;
  double memory_s = 0;
  double exposed_share = 0;
};

void add_gemm_losses(const Signature& signature, const DeviceSpec& device, double least_waste,
                     KernelTime& time) {
  constexpr double kMisalignedSlowdown = 2;
  constexpr double kStoreBytes = 0.6;     // for each result, since stores are slower than loads
  constexpr double kCastExposure = 0.55;  // the cast to a quantised type is a kernel of its own
  const GemmSizes sizes = GemmSizes::of(signature.sizes);
  const double slowdown = is_misaligned(sizes, signature.dtype) ? kMisalignedSlowdown : 1;
  const double bytes = std::max(1.0, static_cast<double>(signature.bytes));
  const double whole_bytes = static_cast<double>(sizes.batch) * static_cast<double>(sizes.k) *
                             static_cast<double>(sizes.n) * info_of(signature.dtype).bits / 8;
  time.compute_s *=
      slowdown * std::max(least_waste, gemm_waste(sizes, bytes / whole_bytes, device));
  time.memory_s *= slowdown * (1 + (kStoreBytes * sizes.results() / bytes));
  // The native backend's casts are priced apart.
  if (!is_quantised(signature.dtype) || sizes.fp8_casts > 0) return;
  time.launches += 1;
  time.exposed_share = std::max(time.exposed_share, kCastExposure);
}

void add_gpu_losses(KernelKind kind, const Signature& signature, const DeviceSpec& device,
                    KernelTime& time) {
  constexpr double kFusedExposure = 0.3;  // a tile cannot start before its queries are in
  if (reads_cache(kind)) {
    time.compute_s *= cache_waste(kind, AttentionSizes::of(signature.sizes));
  } else if (is_attention(kind) && !is_tiled_attention(kind)) {
    time.compute_s *= fused_waste(AttentionSizes::of(signature.sizes), device) *
                      head_waste(kind, signature, device);
    time.exposed_share = std::max(time.exposed_share, kFusedExposure);
  } else if (is_sparse(kind) && kind != KernelKind::Indexer) {
    // Each query has keys of its own, so only the heads of its group fill a tensor core's rows.
    const auto members = static_cast<double>(SparseSizes::of(signature.sizes).members);
    time.compute_s *= padded(members, kTensorCoreSide) / members;
  }
}

/// No timings of recurrences, indexers or sparse attention have been fitted. Unless a cluster
/// states their rates, they compute as fused attention does, and read memory as it does in
/// decoding.
KernelRates rates_of(KernelKind kind, const DeviceSpec& device) {
  if ((!is_sparse(kind) && !is_recurrence(kind)) || device.kernel_rates.contains(kind))
    return device.rates(kind);
  const bool is_backward =
      kind == KernelKind::RecurrenceBackward || kind == KernelKind::SparseAttentionBackward;
  KernelRates rates =
      device.rates(is_backward ? KernelKind::AttentionBackward : KernelKind::Attention);
  rates.memory_efficiency =
      device.rates(is_recurrence(kind) ? kind : KernelKind::PagedAttention).memory_efficiency;
  return rates;
}

std::int64_t launches_of(KernelKind kind, const Signature& signature) {
  if (kind == KernelKind::Matmul) return GemmSizes::of(signature.sizes).launches();
  if (kind == KernelKind::CachedAttention) return 3;  // two GEMMs and a softmax
  return is_tiled_attention(kind)
             ? tiled_launches(AttentionSizes::of(signature.sizes).seq, is_attention_backward(kind))
             : 1;
}

}  // namespace

double kernel_flops(const Signature& signature) {
  const auto* kind = std::get_if<KernelKind>(&signature.kind);
  return kind == nullptr ? 0 : info_of(*kind).work->flops(signature.sizes);
}

double kernel_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device,
                      double least_waste) {
  const KernelRates rates = rates_of(kind, device);
  const double memory_s =
      static_cast<double>(signature.bytes) / (device.memory_bandwidth * rates.memory_efficiency);
  const double flops = kernel_flops(signature);
  if (flops == 0) return rates.latency_s + memory_s;
  const std::size_t dtype = ordinal(signature.dtype);
  const double rate = device.peak_flops[dtype] * rates.compute_efficiency * device.sustained_share *
                      device.dtype_shares[dtype];
  KernelTime time{static_cast<double>(launches_of(kind, signature)), flops / rate, memory_s,
                  device.exposed_share};
  if (device.multiprocessors > 0 && is_matmul(kind)) {
    add_gemm_losses(signature, device, least_waste, time);
  } else if (device.multiprocessors > 0) {
    add_gpu_losses(kind, signature, device, time);
  }
  return (time.launches * rates.latency_s) + std::max(time.compute_s, time.memory_s) +
         (time.exposed_share * std::min(time.compute_s, time.memory_s));
}

}  // namespace tp_plan
