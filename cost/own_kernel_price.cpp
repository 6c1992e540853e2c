#include "cost/own_kernel_price.hpp"

#include <algorithm>

#include "cost/kernel_price.hpp"
#include "cost/own_gemm_price.hpp"
#include "cost/own_kernels.hpp"
#include "cost/own_tile_price.hpp"
#include "cost/price.hpp"
#include "program/kernel_sizes.hpp"

// The models in this file follow from the sources in backend/cuda/kernels. None has been timed on a
// GPU.

namespace tp_plan {
namespace {

/// A scan waits for each batch of indices to come from the L2 cache before it asks for the next. A
/// warp takes 32. Routing's block takes far more, and then waits as long again for their prefix
/// sum.
double scan_seconds(KernelKind kind, std::int64_t indices) {
  constexpr double kCacheLatencyS = 0.2e-6;
  const int for_each_wait = kind == KernelKind::Route ? kChoicesAtOnce / 2 : 32;
  return static_cast<double>(indices) / for_each_wait * kCacheLatencyS;
}

/// The portable kernels move single values rather than 16 bytes at a time, which halves their rate.
constexpr double kSingleValues = 2;

/// One block takes each head, and loads two values for each multiply-add. A multiprocessor loads a
/// quarter as many values as it can multiply.
double own_recurrence_seconds(KernelKind kind, const Signature& signature,
                              const DeviceSpec& device) {
  constexpr double kLoadsSlowdown = 8;
  const auto heads = static_cast<double>(RecurrenceSizes::of(signature.sizes).heads);
  const double busy = std::min(1.0, heads / std::max(1, device.multiprocessors));
  const double compute_s = kLoadsSlowdown * kernel_flops(signature) /
                           (busy * fp32_peak(device) * device.sustained_share);
  return device.rates(kind).latency_s + compute_s +
         traffic_seconds(static_cast<double>(signature.bytes), kind, device);
}

/// Gathered keys and scores pass through memory between the kernels of each tile.
double own_sparse_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device) {
  const SparseSizes sizes = SparseSizes::of(signature.sizes);
  const double element = signature.dtype == DType::Fp32 ? 4 : 2;
  const auto members = static_cast<double>(sizes.members);
  const auto features = static_cast<double>(sizes.key_size + sizes.value_size);
  // An indexer's dots are written by a GEMM, and read by a portable kernel.
  double each = members * sizeof(float) * (1 + kSingleValues);
  // A slot is gathered and then read by GEMMs. In backward its gradient is written and scattered.
  if (kind != KernelKind::Indexer) each += (members + features) * element * (1 + kSingleValues);
  if (kind == KernelKind::SparseAttentionBackward)
    each = (2 * each) + (features * sizeof(float) * (1 + kSingleValues));
  const double bytes = static_cast<double>(sizes.groups) * static_cast<double>(sizes.slots) * each;
  return (static_cast<double>(sizes.launches) * device.default_rates.latency_s) +
         traffic_seconds(bytes, kind, device);
}

}  // namespace

double traffic_seconds(double bytes, KernelKind kind, const DeviceSpec& device) {
  return bytes / (device.memory_bandwidth * device.rates(kind).memory_efficiency);
}

double own_kernel_seconds(KernelKind kind, const Signature& signature, const DeviceSpec& device) {
  if (kind == KernelKind::Matmul) return own_gemm_seconds(signature, device);
  if (kind == KernelKind::ExpertMatmul) return grouped_product_seconds(signature, device);
  if (kind == KernelKind::CachedAttention) return split_attention_seconds(signature, device);
  if (is_recurrence(kind)) return own_recurrence_seconds(kind, signature, device);
  const double usual_s = kernel_seconds(kind, signature, device);
  if (is_sparse(kind)) return usual_s + own_sparse_seconds(kind, signature, device);
  if (is_portable(kind))
    return usual_s + traffic_seconds((kSingleValues - 1) * static_cast<double>(signature.bytes),
                                     kind, device);
  const Shape& sizes = signature.sizes;
  if (sizes.size() != 2 || !has_launches_in_sizes(kind)) return usual_s;
  const auto further = static_cast<double>(std::max<std::int64_t>(0, sizes[0] - 1));
  return usual_s + (further * device.rates(kind).latency_s) + scan_seconds(kind, sizes[1]);
}

}  // namespace tp_plan
