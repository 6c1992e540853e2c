#include "cost/frameworks/software_price.hpp"

#include <algorithm>
#include <cmath>

#include "core/arithmetic.hpp"
#include "cost/frameworks/target.hpp"
#include "cost/kernel_price.hpp"
#include "cost/price.hpp"
#include "program/kernel_sizes.hpp"

namespace tp_plan {
namespace {

/// A kernel that is fused into its neighbour still moves its bytes, but saves its launch.
double with_traffic(Signature signature, double factor, Platform platform) {
  signature.bytes =
      static_cast<std::int64_t>(std::min(1e18, static_cast<double>(signature.bytes) * factor));
  const double seconds = library_seconds(signature, platform.cluster);
  const double fused_share = 1 - platform.target[Coefficient::UnfusedShare];
  if (fused_share == 0) return seconds;
  return seconds - (fused_share *
                    platform.cluster.device.rates(std::get<KernelKind>(signature.kind)).latency_s);
}

double library_gemm_seconds(const Signature& signature, Platform platform) {
  if (signature.usage.purpose != Purpose::Experts || signature.host_bytes > 0)
    return library_seconds(signature, platform.cluster);
  return kernel_seconds(std::get<KernelKind>(signature.kind), signature, platform.cluster.device,
                        platform.target[Coefficient::ExpertArithmetic]);
}

double stall_seconds(const Signature& signature, const Target& target) {
  const auto [cause, count] = stall_of(signature.sizes);
  return target.coefficients[ordinal(Coefficient::StepStall) + ordinal(cause)] *
         static_cast<double>(count);
}

/// How many times faster the GPU multiplies in this type than the frameworks' fitted fp8. That was
/// fitted on NVIDIA's GPUs, so on AMD's it stands for twice the 16-bit rate.
double gain_over_fp8(DType dtype, const DeviceSpec& device) {
  const auto rate = [&](DType each) {
    return device.peak_flops[ordinal(each)] * device.dtype_shares[ordinal(each)];
  };
  const double fitted = device.is_amd() ? 2 * rate(DType::Bf16) : rate(DType::Fp8);
  return fitted > 0 && rate(dtype) > 0 ? rate(dtype) / fitted : 8.0 / info_of(dtype).bits;
}

/// An fp8 GEMM runs as a 16-bit one of half the depth does, and other types by their rate against
/// fp8. Its first operand is cast by a kernel of its own.
double quantised_gemm_seconds(Signature signature, Platform platform) {
  constexpr std::int64_t kAlignedDepth = 8;
  const Cluster& cluster = platform.cluster;
  const Target& target = platform.target;
  GemmSizes sizes = GemmSizes::of(signature.sizes);
  const auto [batch, m, n, k] = MatmulSize(sizes);
  const DType dtype = signature.dtype;
  const std::int64_t bytes = batch * (bytes_of_elements(dtype, (m * k) + (k * n)) + (2 * m * n));
  // 4-bit weights may meet 8-bit activations, and are then read at their own size.
  signature.bytes = is_block_scaled(dtype) ? std::min(bytes, signature.bytes) : bytes;
  signature.dtype = DType::Bf16;
  const double depth = static_cast<double>(k) / 2 / gain_over_fp8(dtype, cluster.device);
  sizes.k = round_up(static_cast<std::int64_t>(std::ceil(std::min(depth, 1e15))), kAlignedDepth);
  signature.sizes = sizes.list();
  const double casts_s = target[Coefficient::Fp8Casts] *
                         static_cast<double>(target.traits.cast_bytes * batch * m * k) /
                         cluster.device.memory_bandwidth;
  return casts_s + (library_gemm_seconds(signature, platform) * target[Coefficient::Fp8Matmul]);
}

double gemm_price(const Signature& signature, Platform platform) {
  const Cluster& cluster = platform.cluster;
  const Target& target = platform.target;
  double seconds = is_quantised(signature.dtype) ? quantised_gemm_seconds(signature, platform)
                                                 : library_gemm_seconds(signature, platform);
  if (signature.usage.purpose == Purpose::Gradients)
    seconds += target[Coefficient::Accumulation] * GemmSizes::of(signature.sizes).results() /
               cluster.device.memory_bandwidth;
  return seconds * signature.usage.share * target[Coefficient::Matmul] *
         (signature.usage.purpose == Purpose::Experts ? target[Coefficient::ExpertMatmul] : 1);
}

/// Frameworks update offloaded state on the host's cores, and copy the new weights to the device.
/// Paged state instead moves to the device and back.
double host_update_seconds(const Signature& signature, Platform platform) {
  const DeviceSpec& device = platform.cluster.device;
  const Target& target = platform.target;
  if (target.traits.pages_moments) return library_seconds(signature, platform.cluster);
  return (target[Coefficient::HostOptimizer] * static_cast<double>(signature.host_bytes) /
          device.host.memory_bandwidth) +
         host_link_seconds(std::max<std::int64_t>(0, signature.bytes - signature.host_bytes),
                           device);
}

double kernel_price(KernelKind kind, const Signature& signature, Platform platform) {
  const Cluster& cluster = platform.cluster;
  const Target& target = platform.target;
  const auto with_more_traffic = [&](Coefficient factor) {
    return with_traffic(signature, target[factor], platform);
  };
  if (target.traits.takes_views && (kind == KernelKind::Permute || kind == KernelKind::Slice))
    return 0;
  switch (info_of(kind).rate) {
    case FrameworkRate::Gemm: return gemm_price(signature, platform);
    case FrameworkRate::Attention:
      return library_seconds(signature, cluster) * target[Coefficient::Attention] *
             (signature.usage.drops ? target[Coefficient::AttentionDropout] : 1) /
             (target.traits.portable_attention ? cluster.device.portable_attention_share : 1);
    case FrameworkRate::DecodeAttention:
      return library_seconds(signature, cluster) * target[Coefficient::DecodeAttention];
    case FrameworkRate::Softmax: return with_more_traffic(Coefficient::Softmax);
    case FrameworkRate::Routing: return with_more_traffic(Coefficient::Routing);
    case FrameworkRate::Loss: return with_more_traffic(Coefficient::Loss);
    case FrameworkRate::Optimizer:
      return signature.host_bytes > 0 ? host_update_seconds(signature, platform)
                                      : with_more_traffic(Coefficient::Optimizer);
    case FrameworkRate::Dropout: return with_more_traffic(Coefficient::Dropout);
    case FrameworkRate::Copies: return with_more_traffic(Coefficient::Copies);
    case FrameworkRate::Elementwise: return with_more_traffic(Coefficient::Elementwise);
    case FrameworkRate::Stall: return stall_seconds(signature, target);
    case FrameworkRate::Hardware: break;
  }
  return library_seconds(signature, cluster);
}

double communication_price(CommKind kind, const Signature& signature, Platform platform) {
  const Cluster& cluster = platform.cluster;
  const Target& target = platform.target;
  const Usage& usage = signature.usage;
  if (kind == CommKind::HostCopy) return library_seconds(signature, cluster);
  const double alone_s = kind == CommKind::AllReduce && target.traits.engine_all_reduce
                             ? engine_all_reduce_seconds(signature, cluster)
                             : library_seconds(signature, cluster);
  const double whole_s =
      (alone_s * exchange_slowdown(usage.purpose, target)) + target[Coefficient::CollectiveDelay];
  if (!is_discounted(usage)) return whole_s;
  const DeviceSpec& device = cluster.device;
  const double rate =
      std::max(device.peak_flops[ordinal(DType::Bf16)], device.peak_flops[ordinal(DType::Fp16)]) *
      device.rates(KernelKind::Matmul).compute_efficiency * device.sustained_share;
  const double cover_s = usage.cover_flops / rate;
  return whole_s - ((1 - exposed_share(usage.purpose, true, target)) * std::min(whole_s, cover_s));
}

}  // namespace

double jitter_factor(const Target& target, int devices) {
  constexpr double kOneNode = 8;
  return 1 + (target[Coefficient::Jitter] * std::log2(std::max(1.0, devices / kOneNode)));
}

double exposed_share(Purpose purpose, bool in_pieces, const Target& target) {
  // The replay itself finds how long a stage waits for its messages.
  if (purpose == Purpose::Pipeline) return 0;
  constexpr std::array kByPurpose = {Coefficient::TensorExposed, Coefficient::ContextExposed,
                                     Coefficient::ExpertsExposed, Coefficient::ZeroExposed,
                                     Coefficient::GradientsExposed};
  const bool is_overlapped = in_pieces && purpose == Purpose::Tensor;
  return std::min(
      1.0, target[is_overlapped ? Coefficient::TpOverlapExposed : kByPurpose[ordinal(purpose)]]);
}

bool is_discounted(const Usage& usage) { return usage.cover_flops > 0; }

double exchange_slowdown(Purpose purpose, const Target& target) {
  switch (purpose) {
    case Purpose::Experts: return target[Coefficient::ExpertExchange];
    case Purpose::Layers: return target[Coefficient::ZeroExchange];
    case Purpose::Gradients: return target[Coefficient::GradientExchange];
    default: return target[Coefficient::Collectives];
  }
}

double launch_seconds(const Signature& signature, const Target& target) {
  if (signature.communicates()) return target[Coefficient::CollectiveHost];
  const KernelKind kind = std::get<KernelKind>(signature.kind);
  const FrameworkRate rate = info_of(kind).rate;
  if (rate == FrameworkRate::Stall) return 0;
  if (rate == FrameworkRate::Routing)
    return target[Coefficient::KernelHost] + target[Coefficient::RoutingHost];
  const bool is_gemm = rate == FrameworkRate::Gemm;
  const bool casts = is_gemm && is_quantised(signature.dtype);
  const std::int64_t launches = is_gemm ? GemmSizes::of(signature.sizes).launches() : 1;
  // Transformer Engine's grouped GEMM is a loop that casts and launches for each expert.
  const double experts_s = is_gemm && signature.usage.purpose == Purpose::Experts
                               ? target[Coefficient::ExpertHost] *
                                     static_cast<double>(GemmSizes::of(signature.sizes).batch)
                               : 0;
  return experts_s +
         ((target[Coefficient::KernelHost] + (casts ? target[Coefficient::Fp8Host] : 0)) *
          signature.usage.share * static_cast<double>(launches));
}

double price_seconds(const Signature& signature, Platform platform) {
  const auto& [cluster, target] = platform;
  // Exact timings and `jitter` were measured on the native backend, and apply only to it.
  if (target.traits.own_backend)
    return busy_seconds(signature, cluster) * ranks_per_core(cluster.devices, cluster.host_cores) *
           cluster.jitter;
  const auto* kernel = std::get_if<KernelKind>(&signature.kind);
  return jitter_factor(target, cluster.devices) * target[Coefficient::Pace] *
         (kernel != nullptr
              ? kernel_price(*kernel, signature, platform)
              : communication_price(std::get<CommKind>(signature.kind), signature, platform));
}

}  // namespace tp_plan
