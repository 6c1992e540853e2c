#include "cost/frameworks/overheads.hpp"

#include <algorithm>

#include "cost/frameworks/software_price.hpp"
#include "cost/frameworks/targets.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

/// Megatron has the fastest published runs, and torchtitan with whole layers compiled the
/// cheapest launches.
Target best_trainer() {
  Target best = *fitted_target({.name = "megatron"});
  const SharedTarget compiled =
      fitted_target({.name = "torchtitan", .year = 2025, .settings = {{"compiled", "true"}}});
  double& launch_s = best.coefficients[ordinal(Coefficient::KernelHost)];
  launch_s = std::min(launch_s, compiled[Coefficient::KernelHost]);
  return best;
}

const Target& best_software(bool serves) {
  static const Target trainer = best_trainer();
  // That generation launched its kernels from C++, as the native backend does.
  static const Target engine = *fitted_target({.name = "trtllm", .year = 2024});
  return serves ? engine : trainer;
}

bool has_untimed_gpus(const Cluster& cluster) {
  return cluster.device.kind == DeviceKind::Gpu && cluster.calibration_runs == 0 &&
         cluster.timings.empty();
}

}  // namespace

Overheads::Overheads(Platform platform, bool serves)
    : cluster_(&platform.cluster),
      target_(&platform.target),
      software_(target_->traits.own_backend ? nullptr : target_) {
  if (software_ != nullptr || !has_untimed_gpus(*cluster_)) return;
  software_ = &best_software(serves);
  is_borrowed_ = true;
  borrowed_jitter_ = jitter(cluster_->devices);
}

double Overheads::seconds(const Action& action, const Signature& signature) const {
  const double price_s = price_seconds(signature, {*cluster_, *target_});
  if (!is_borrowed_) return price_s;
  if (!signature.communicates() || signature.copies_to_host()) return price_s * borrowed_jitter_;
  // Another framework may beat the modelled link time. The native backend does not borrow that
  // gain, so the factor is at least 1.
  const double slowdown = std::max(1.0, exchange_slowdown(usage_of(action).purpose, *software_));
  return ((price_s * slowdown) + (*software_)[Coefficient::CollectiveDelay]) * borrowed_jitter_;
}

double Overheads::hindering_share(const Action& action, const Signature& signature) const {
  if (software_ == nullptr || !signature.communicates()) return 0;
  // A copy engine moves weights and gradients without taking multiprocessors from the arithmetic.
  if (signature.copies_to_host() && (is_borrowed_ || signature.usage.purpose == Purpose::Layers))
    return 0;
  if (!is_borrowed_)
    return is_discounted(signature.usage) ? 1 : hindering_share(signature.usage.purpose);
  // The native backend overlaps tp's collectives by running them as rings of transfers.
  return exposed_share(usage_of(action).purpose, std::holds_alternative<Transfer>(action),
                       *software_);
}

double Overheads::hindering_share(Purpose purpose) const {
  return software_ == nullptr ? 0 : exposed_share(purpose, false, *software_);
}

double Overheads::host_seconds(const Signature& signature) const {
  return software_ == nullptr
             ? 0
             : launch_seconds(signature, *software_) * (*software_)[Coefficient::Pace];
}

double Overheads::host_wait_seconds(double host_s, double device_s) const {
  if (software_ == nullptr) return 0;
  return std::max(0.0, host_s - device_s) +
         (std::min(1.0, (*software_)[Coefficient::HostExposed]) * std::min(host_s, device_s));
}

double Overheads::jitter(int devices) const {
  return software_ == nullptr ? 1 : jitter_factor(*software_, devices);
}

}  // namespace tp_plan
