#include "calibration/fit/stats_fit.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/arithmetic.hpp"
#include "cost/price.hpp"

namespace tp_plan {
namespace {

constexpr double kPriorWeight = 2e-4;  // The timings together have a weight of 1.
constexpr double kOutlier = 0.15;      // Log errors beyond this count linearly, not squared.

/// A physical parameter inside the cluster that is being fitted.
struct Knob {
  double* value;
  double least;
  double most;
};

Knob efficiency(double& value) { return {&value, 1e-4, 20}; }
Knob latency(double& value) { return {&value, 1e-8, 1}; }

using Timings = std::vector<std::pair<Signature, double>>;

template <class Keep>
Timings timings_where(const Cluster& cluster, const Keep& keep) {
  Timings kept;
  for (const auto& timing : cluster.timings) {
    if (keep(timing.first)) kept.emplace_back(timing);
  }
  return kept;
}

/// Long instructions weigh more, since they take most of a training step's time.
double misfit(const Timings& timings, const Cluster& cluster) {
  double total = 0;
  double weights = 0;
  for (const auto& [signature, seconds] : timings) {
    const double error = std::log(modelled_seconds(signature, cluster) / seconds);
    total += std::sqrt(seconds) * 2 * kOutlier * (std::hypot(error, kOutlier) - kOutlier);
    weights += std::sqrt(seconds);
  }
  return total / weights;
}

/// A pattern search on a log scale, through the cost model itself. The knobs point into `cluster`.
/// Diagonal moves follow the valleys where two parameters trade off.
void fit(const std::vector<Knob>& knobs, const Timings& timings, const Cluster& cluster) {
  if (timings.empty()) return;
  std::vector<double> prior;
  prior.reserve(knobs.size());
  for (const Knob& knob : knobs) prior.push_back(std::clamp(*knob.value, knob.least, knob.most));
  const auto loss_at = [&](const std::vector<double>& shifts) {
    double loss = 0;
    for (std::size_t i = 0; i < knobs.size(); ++i) {
      *knobs[i].value = std::clamp(prior[i] * std::exp(shifts[i]), knobs[i].least, knobs[i].most);
      loss += kPriorWeight * shifts[i] * shifts[i];
    }
    return loss + misfit(timings, cluster);
  };
  std::vector<double> best(knobs.size());
  double best_loss = loss_at(best);
  const int directions = static_cast<int>(std::lround(std::pow(3, knobs.size())));
  for (double step = 1; step > 1e-3;) {
    const double before = best_loss;
    for (int direction = 0; direction < directions; ++direction) {
      std::vector<double> trial = best;
      for (int i = 0, digits = direction; i < length(trial); ++i, digits /= 3)
        trial[i] += step * ((digits % 3) - 1);
      if (const double loss = loss_at(trial); loss < best_loss)
        std::tie(best, best_loss) = std::pair(trial, loss);
    }
    if (best_loss > before - 1e-9) step /= 2;
  }
  loss_at(best);
}

void fit_kernels(Cluster& cluster) {
  DeviceSpec& device = cluster.device;
  std::set<KernelKind> seen;
  for (const auto& [signature, seconds] : cluster.timings) {
    if (!signature.communicates()) seen.insert(std::get<KernelKind>(signature.kind));
  }
  if (!seen.empty()) device.basis = Basis::Measured;
  for (const KernelKind kind : seen) {
    KernelRates& rates = device.kernel_rates.emplace(kind, device.default_rates).first->second;
    const Timings timings =
        timings_where(cluster, [&](const Signature& each) { return each.name() == name_of(kind); });
    std::vector knobs = {efficiency(rates.memory_efficiency), latency(rates.latency_s)};
    if (kernel_flops(timings[0].first) > 0) knobs.push_back(efficiency(rates.compute_efficiency));
    fit(knobs, timings, cluster);
  }
}

void fit_link(Cluster& cluster, int level) {
  Link& link = cluster.links[level];
  const auto is_on_link = [&](const Signature& each) {
    return each.communicates() && !each.copies_to_host() && outermost_link(each, cluster) == level;
  };
  const Timings all = timings_where(cluster, is_on_link);
  if (all.empty()) return;
  link.basis = Basis::Measured;
  // Collectives that were not measured move with the link's default efficiency.
  const std::map<CommKind, double> earlier = std::exchange(link.efficiencies, {});
  const double earlier_default = link.default_efficiency;
  std::vector knobs = {efficiency(link.default_efficiency), latency(link.latency_s)};
  if (link.ramp_s > 0) knobs.push_back(latency(link.ramp_s));
  fit(knobs, all, cluster);
  for (const auto& [kind, value] : earlier)
    link.efficiencies[kind] = std::min(20.0, value * link.default_efficiency / earlier_default);
  std::map<CommKind, Timings> by_kind;
  for (const auto& timing : all) by_kind[std::get<CommKind>(timing.first.kind)].push_back(timing);
  for (const auto& [kind, timings] : by_kind) {
    fit({efficiency(link.efficiencies.emplace(kind, link.default_efficiency).first->second)},
        timings, cluster);
  }
}

double jitter_of(const Measurements& run) {
  double busy_s = 0;
  for (const SignatureTiming& timing : run.timings)
    busy_s += static_cast<double>(timing.calls) * timing.seconds;
  const double expected_s =
      run.replayed_s.value_or(busy_s * ranks_per_core(run.ranks(), run.host_cores));
  return std::clamp(run.step_time_s() / expected_s, 0.01, 100.0);
}

}  // namespace

Cluster calibrated(Cluster cluster, const std::vector<Measurements>& runs) {
  std::map<Signature, std::vector<double>> samples;
  std::vector<double> jitters;
  for (const Measurements& run : runs) {
    for (const SignatureTiming& timing : run.timings)
      samples[timing.signature].push_back(timing.seconds);
    jitters.push_back(jitter_of(run));
    cluster.device.attention = run.attention.value_or(cluster.device.attention);
  }
  for (const auto& [signature, seconds] : samples) cluster.timings[signature] = median(seconds);
  const int all_runs = cluster.calibration_runs + length(runs);
  cluster.jitter =
      std::lerp(cluster.jitter, median(jitters), static_cast<double>(runs.size()) / all_runs);
  cluster.calibration_runs = all_runs;
  fit_kernels(cluster);
  for (int level = 0; level < length(cluster.links); ++level) fit_link(cluster, level);
  return cluster;
}

}  // namespace tp_plan
