#include "cost/own_tile_price.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/own_kernel_price.hpp"
#include "program/attention.hpp"
#include "program/expert_tiles.hpp"
#include "program/kernel_sizes.hpp"

// These models follow from the sources in backend/cuda/kernels. None has been timed on a GPU.

namespace tp_plan {
namespace {

/// What one launch does.
struct TileWork {
  double blocks = 1;
  double flops = 0;  // with those of the tiles' overhang
  bool is_thin = true;
  double trips = 1;  // to memory, which a block makes one after the other
};

/// The rate of a kernel whose warps multiply fragments out of shared memory.
double fragment_rate(DType dtype, bool is_thin, const DeviceSpec& device) {
  // Hopper and its successors reach their peak only with instructions for several warps at once.
  constexpr double kMostOfMultiprocessor = 4.6e12;
  // A wide tile has room for only one step's loads ahead of its products.
  constexpr double kWideShare = 0.75;
  // A thin tile uses each value that it loads only once, so shared memory sets its pace.
  constexpr double kThinShare = 0.25;
  if (dtype == DType::Fp32) return kThinShare * fp32_peak(device);
  double peak = device.peak_flops[ordinal(is_half(dtype) ? dtype : DType::Bf16)];
  if (device.multiprocessors > 0)
    peak = std::min(peak, kMostOfMultiprocessor * device.multiprocessors);
  return peak * (is_thin ? kThinShare : kWideShare);
}

double tile_seconds(KernelKind kind, const TileWork& work, const Signature& signature,
                    const DeviceSpec& device) {
  constexpr double kMemoryLatencyS = 0.7e-6;
  const double idle = std::max(1.0, device.multiprocessors / work.blocks);
  const double compute_s = idle * work.flops /
                           (fragment_rate(signature.dtype, work.is_thin, device) *
                            device.rates(kind).compute_efficiency * device.sustained_share);
  // Few blocks have too few bytes on their way to draw the whole bandwidth.
  const double memory_s =
      std::max(traffic_seconds(static_cast<double>(signature.bytes), kind, device),
               work.trips * kMemoryLatencyS);
  return device.rates(kind).latency_s + std::max(compute_s, memory_s) +
         (device.exposed_share * std::min(compute_s, memory_s));
}

CacheSplits splits_of(const AttentionSizes& sizes) {
  return {{sizes.batch, sizes.seq, sizes.kv_heads, sizes.group, sizes.head_size}, sizes.seq};
}

}  // namespace

double fp32_peak(const DeviceSpec& device) {
  constexpr double kUsualFp32Share = 1.0 / 16;  // for a GPU that states only its tensor peaks
  const double peak = device.peak_flops[ordinal(DType::Fp32)];
  return peak > 0 ? peak : std::ranges::max(device.peak_flops) * kUsualFp32Share;
}

double grouped_product_seconds(const Signature& signature, const DeviceSpec& device) {
  const GemmSizes sizes = GemmSizes::of(signature.sizes);
  const bool is_thin = takes_thin_tiles(sizes.m, signature.dtype);
  const ExpertTile& tile = is_thin ? kThinTile : kWideTile;
  // The counts vary, so an expert's last piece of rows is half full on average.
  const auto pieces = [](std::int64_t size, int each, bool counts_rows) {
    const double exact = static_cast<double>(size) / each;
    return counts_rows ? std::max(1.0, exact + 0.5) : std::ceil(exact);
  };
  const int depth = tile.depth_bytes / (signature.dtype == DType::Fp32 ? 4 : 2);
  const double steps = pieces(sizes.k, depth, sizes.transpose_a);
  const double blocks = static_cast<double>(sizes.batch) *
                        pieces(sizes.m, tile.rows, !sizes.transpose_a) *
                        pieces(sizes.n, tile.columns, false);
  return tile_seconds(KernelKind::ExpertMatmul,
                      {blocks, 2 * blocks * steps * tile.rows * tile.columns * depth, is_thin,
                       steps / (tile.stages - 1)},
                      signature, device);
}

double split_attention_seconds(const Signature& signature, const DeviceSpec& device) {
  constexpr KernelKind kKind = KernelKind::CachedAttention;
  const AttentionSizes sizes = AttentionSizes::of(signature.sizes);
  const CacheSplits splits = splits_of(sizes);
  const auto panels = [](std::int64_t size) {
    return static_cast<double>(ceil_div(size, CacheSplits::kPanel));
  };
  const double flops = 4 * static_cast<double>(splits.teams) * CacheSplits::kHeads *
                       static_cast<double>(sizes.seq) * static_cast<double>(sizes.head_size);
  const double trips = 2 * panels(std::min(sizes.seq, splits.keys_each)) * panels(sizes.head_size);
  return tile_seconds(kKind, {static_cast<double>(splits.blocks()), flops, true, trips}, signature,
                      device) +
         (splits.count > 1 ? device.rates(kKind).latency_s : 0);
}

std::int64_t split_attention_bytes(const Kernel& kernel, const Mesh& mesh,
                                   const Signature& signature) {
  const AttentionSizes sizes = AttentionSizes::of(signature.sizes);
  const std::int64_t splits = splits_of(sizes).count;
  const TensorLayout& result = kernel.outputs[0].layout;
  const std::int64_t parts = splits > 1 ? splits * largest_shard_elements(result, mesh) : 0;
  return (sizes.batch * sizes.seq * sizes.kv_heads *
          kernel.inputs[1].layout.bytes_of(2 * sizes.head_size)) +
         (2 * parts * bytes_per_element(DType::Fp32)) +
         largest_shard_bytes(kernel.inputs[0].layout, mesh) + largest_shard_bytes(result, mesh);
}

}  // namespace tp_plan
