#include "api/calibration.hpp"

#include <fmt/format.h>

#include <cmath>

#include "api/benchmark_plans.hpp"
#include "api/comparison.hpp"
#include "api/running.hpp"
#include "api/site.hpp"
#include "cost/price.hpp"
#include "planner/calibration/fit.hpp"

namespace tp_plan {
namespace {

constexpr int kBenchmarkSteps = 5;

double model_error(const Cluster& cluster, const std::vector<Measurements>& runs) {
  double off_s = 0;
  double total_s = 0;
  for (const Measurements& run : runs) {
    for (const auto& [signature, calls, seconds] : run.timings) {
      off_s +=
          static_cast<double>(calls) * std::abs(modelled_seconds(signature, cluster) - seconds);
      total_s += static_cast<double>(calls) * seconds;
    }
  }
  return off_s / total_s;
}

Measurements load_for(const Cluster& cluster, const std::string& path) {
  Measurements run = load_measurements(path);
  if (run.device_kind != cluster.device.kind) {
    throw InputError(fmt::format("{}: device_kind: measured on {}, which says nothing about {}",
                                 path, name_of(run.device_kind), cluster.device.name),
                     fmt::format("calibrate the cluster that it ran on, such as {}:{}",
                                 run.device_kind == DeviceKind::Cpu ? "cpu" : "h100", run.ranks()));
  }
  for (const SignatureTiming& timing : run.timings) {
    const Signature& signature = timing.signature;
    if (signature.communicates() ? !cluster.links.empty()
                                 : kernel_flops(signature) == 0 ||
                                       cluster.device.peak_flops[ordinal(signature.dtype)] > 0) {
      continue;
    }
    throw InputError(fmt::format("{}: timings: {} has no link or peak for {} in {}", path,
                                 cluster.name, signature.name(), name_of(signature.dtype)),
                     "calibrate the cluster that it ran on");
  }
  return run;
}

}  // namespace

void check_uniform(const Cluster& cluster, const std::string& command) {
  if (cluster.groups.empty()) return;
  throw InputError(
      fmt::format("cluster {}: {} fits one kind of GPU, and this has several", cluster.name,
                  command),
      R"(calibrate each kind alone, and copy its "device" and "links" into its group)");
}

Calibration calibrate(const Cluster& cluster, const std::vector<std::string>& stats_files,
                      const Reporter& reporter, Job& job) {
  check_uniform(cluster, "calibrate");
  std::vector<Measurements> runs;
  runs.reserve(stats_files.size());
  for (const std::string& path : stats_files) runs.push_back(load_for(cluster, path));
  Cluster prior = cluster;
  if (runs.empty()) {
    const Site site = choose_site(std::nullopt, cluster.device.kind, job);
    if (site.gpus == nullptr) prior.host_cores = job.cores();
    warn_of_other_gpu(cluster.device, site, reporter);
    runs = measure_in_turn(benchmark_plans(prior), kBenchmarkSteps, site, reporter);
  }
  reporter.progress("fitting");
  Cluster after = calibrated(std::move(prior), runs);
  const double error_after = model_error(after, runs);
  return {cluster, std::move(after), static_cast<int>(runs.size()), model_error(cluster, runs),
          error_after};
}

}  // namespace tp_plan
