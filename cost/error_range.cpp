#include "cost/error_range.hpp"

#include <algorithm>
#include <cmath>

#include "cost/fits.hpp"
#include "cost/frameworks/target.hpp"
#include "cost/hardware/network.hpp"

namespace tp_plan {
namespace {

/// The extra error for a GPU known only from its datasheet. It reflects how much the fitted GPUs
/// differ in the share of their peak that they sustain.
constexpr double kUnfittedGpu = 0.2;
/// The same for AMD's GPUs. One machine's runs are all that is known of them, and a framework runs
/// other kernels there than those that it was measured with.
constexpr double kUnfittedMaker = 0.4;
/// The same for software of which no runs have been published. Known trainers differ by this much.
constexpr double kUnknownTarget = 0.12;
/// The relative error of the time spent waiting for a network that has not been timed.
constexpr double kUntimedNetwork = 0.4;
/// No published reading covers the buffers of CUDA graphs or of the libraries for overlap, so the
/// memory is never taken to be known more closely than this.
constexpr double kLeastMemoryDoubt = 0.06;
/// An uncalibrated CPU's speed is a guess.
constexpr double kUnknownCpu = 0.8;

Basis basis_of(Platform platform) {
  const auto& [cluster, target] = platform;
  const auto own = cluster.target_factors.find(target.name);
  const bool has_run = target.traits.own_backend
                           ? cluster.calibration_runs > 0
                           : own != cluster.target_factors.end() && own->second.contains("pace");
  if (has_run) return Basis::Measured;
  // Microbenchmarks do not show a framework's overheads, so they count as Published at best.
  return std::min(cluster.device.basis, Basis::Published);
}

}  // namespace

double added_doubt(Platform platform, double exposed_share) {
  const auto& [cluster, target] = platform;
  const Basis basis = basis_of(platform);
  if (basis == Basis::Measured) return 0;
  double gpu = basis == Basis::Datasheet ? kUnfittedGpu : 0;
  if (cluster.device.is_amd()) gpu = kUnfittedMaker;
  const bool is_network_known =
      !crosses_nodes(cluster) || cluster.links.back().basis == Basis::Measured;
  const bool is_target_known = target.name != "generic" && !target.traits.own_backend;
  return std::hypot(gpu, is_network_known ? 0 : kUntimedNetwork * exposed_share,
                    is_target_known ? 0 : kUnknownTarget);
}

ErrorRange error_range(Platform platform, JobKind kind, double exposed_share) {
  const Basis basis = basis_of(platform);
  const auto bound = [&](std::string_view key, bool is_known) {
    const auto errors = run_fit().find("errors");
    return errors ? (*errors)[key][is_known ? "known_cluster" : "new_cluster"].number(0, 100) : 0;
  };
  const bool is_guess =
      basis == Basis::Datasheet && platform.cluster.device.kind == DeviceKind::Cpu;
  return {basis,
          is_guess ? kUnknownCpu
                   : std::hypot(bound(name_of(kind), basis == Basis::Measured),
                                added_doubt(platform, exposed_share)),
          std::max(kLeastMemoryDoubt, bound("memory", platform.target.name != "generic"))};
}

}  // namespace tp_plan
