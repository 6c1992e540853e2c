#include "calibration/fit/run_priors.hpp"

namespace tp_plan {
namespace {

/// The prior standard deviation of a coefficient's logarithm. It is smallest for coefficients that
/// kernel timings already constrain. If those were left free, they would absorb one model's quirks
/// and predict the other models worse.
double prior_spread_of(Coefficient coefficient) {
  using enum Coefficient;
  switch (coefficient) {
    case Matmul: return 0.05;
    case ExpertMatmul:
    case Fp8Matmul:
    case AttentionDropout:
    case DecodeAttention: return 0.1;
    case HostOptimizer: return 0.6;
    case ExpertExchange: return 0.2;
    case Jitter: return 0.25;
    default: break;
  }
  if (coefficient < Elementwise) return 0.3;
  if (coefficient < TensorExposed || (coefficient >= KernelHost && coefficient < StepStall))
    return 0.4;
  return is_of_memory(coefficient) ? 0.8 : 1;
}

}  // namespace

Unknown coefficient_unknown(Coefficient coefficient, double prior) {
  Unknown unknown{"", prior, prior_spread_of(coefficient)};
  if (coefficient < Coefficient::Accumulation) unknown.least = 1 / kMostGainOverTimings;
  if (is_exposed_share(coefficient)) unknown.most = 1;
  return unknown;
}

Unknown sustained_unknown(const DeviceSpec& device, double prior) {
  // A GPU without timings of its own may beat those that it borrows, or boost above its rated
  // clock.
  return device.basis == Basis::Datasheet ? Unknown{"", prior, 0.15, 0, kMostGainOverTimings}
                                          : Unknown{"", prior, 0.1, 0, 1};
}

}  // namespace tp_plan
