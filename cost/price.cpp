#include "cost/price.hpp"

#include "cost/kernel_price.hpp"
#include "cost/link_price.hpp"
#include "cost/own_kernel_price.hpp"

namespace tp_plan {

double modelled_seconds(const Signature& signature, const Cluster& cluster) {
  if (const auto* kind = std::get_if<KernelKind>(&signature.kind)) {
    const bool is_own = !cluster.target && cluster.device.kind == DeviceKind::Gpu;
    return (is_own ? own_kernel_seconds : kernel_seconds)(*kind, signature, cluster.device);
  }
  return communication_seconds(std::get<CommKind>(signature.kind), signature, cluster);
}

double busy_seconds(const Signature& signature, const Cluster& cluster) {
  const auto measured = cluster.timings.find(signature);
  return measured != cluster.timings.end() ? measured->second
                                           : modelled_seconds(signature, cluster);
}

}  // namespace tp_plan
