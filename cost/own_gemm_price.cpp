#include "cost/own_gemm_price.hpp"

#include "cost/kernel_price.hpp"
#include "program/kernel_sizes.hpp"

namespace tp_plan {
namespace {

/// Extra time for a bias. It is first copied into the result, which the GEMM then reads again.
double bias_seconds(const Signature& signature, const DeviceSpec& device) {
  const GemmSizes sizes = GemmSizes::of(signature.sizes);
  const auto launches = static_cast<double>(sizes.launches());
  const double bytes = sizes.results() * (signature.dtype == DType::Fp32 ? 4 : 2);
  return (launches * device.rates(KernelKind::Copy).latency_s) +
         traffic_seconds((1 + device.exposed_share) * bytes, KernelKind::Copy, device);
}

}  // namespace

void add_own_gemm_sizes(const Kernel& kernel, Signature& signature) {
  if (kernel.inputs.size() > 2) {
    GemmSizes sizes = GemmSizes::of(signature.sizes);
    sizes.bias_comes_first = true;
    signature.sizes = sizes.list();
  }
}

double own_gemm_seconds(const Signature& signature, const DeviceSpec& device) {
  return kernel_seconds(KernelKind::Matmul, signature, device) +
         (GemmSizes::of(signature.sizes).bias_comes_first ? bias_seconds(signature, device) : 0);
}

}  // namespace tp_plan
