#include "cost/price.hpp"

#include <algorithm>

#include "cost/kernel_price.hpp"
#include "cost/link_price.hpp"
#include "cost/own_kernel_price.hpp"

namespace tp_plan {

double host_link_seconds(std::int64_t bytes, const DeviceSpec& device) {
  // PCIe's packets and its flow control take the rest of the nominal rate.
  constexpr double kPayloadShare = 0.75;
  if (bytes == 0) return 0;
  // A CPU rank's memory is the host's, and a copy reads and writes it.
  const double rate = device.kind == DeviceKind::Cpu ? device.memory_bandwidth / 2
                                                     : device.host.link_bandwidth * kPayloadShare;
  return device.default_rates.latency_s + (static_cast<double>(bytes) / rate);
}

namespace {

/// A kernel goes no faster than the operands that it has on the host can reach it.
double beside_host(double kernel_s, const Signature& signature, const DeviceSpec& device) {
  return device.kind == DeviceKind::Cpu
             ? kernel_s
             : std::max(kernel_s, host_link_seconds(signature.host_bytes, device));
}

}  // namespace

double library_seconds(const Signature& signature, const Cluster& cluster) {
  const DeviceSpec& device = cluster.device;
  if (const auto* kind = std::get_if<KernelKind>(&signature.kind))
    return beside_host(kernel_seconds(*kind, signature, device), signature, device);
  if (signature.copies_to_host()) return host_link_seconds(signature.bytes, device);
  return communication_seconds(std::get<CommKind>(signature.kind), signature, cluster);
}

double modelled_seconds(const Signature& signature, const Cluster& cluster) {
  const auto* kind = std::get_if<KernelKind>(&signature.kind);
  return kind != nullptr && cluster.device.kind == DeviceKind::Gpu
             ? beside_host(own_kernel_seconds(*kind, signature, cluster.device), signature,
                           cluster.device)
             : library_seconds(signature, cluster);
}

double busy_seconds(const Signature& signature, const Cluster& cluster) {
  const auto measured = cluster.timings.find(signature);
  return measured != cluster.timings.end() ? measured->second
                                           : modelled_seconds(signature, cluster);
}

}  // namespace tp_plan
