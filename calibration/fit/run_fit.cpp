#include "calibration/fit/run_fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <set>

#include "calibration/fit/own_evidence.hpp"
#include "calibration/fit/run_priors.hpp"
#include "calibration/fit/run_problem.hpp"
#include "calibration/fit/usable_runs.hpp"
#include "core/arithmetic.hpp"
#include "cost/hardware/network.hpp"
#include "planner/measured_plans.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

using Kind = RunKnob::Kind;

/// Narrows the priors of the time coefficients on a user's cluster, which is closer to the fitted
/// values than those are to their own priors. Memory readings have no noise, so the priors of the
/// memory coefficients are not narrowed.
constexpr double kOwnSpread = 0.25;

template <class Visit>
void for_each_coefficient(const Visit& visit) {
  for (std::size_t index = 0; index < kEnumSize<Coefficient>; ++index)
    visit(static_cast<Coefficient>(index));
}

OwnEvidence evidence_for(const std::string& target, const std::vector<UsableRun>& runs) {
  std::vector<double> errors;
  std::set<std::array<std::int64_t, 3>> workloads;
  for (const UsableRun& each : runs) {
    if (each.run.software.name != target || !each.time_error) continue;
    errors.push_back(*each.time_error);
    const SearchRequest& request = each.run.request;
    workloads.insert(
        {parameter_count(request.graph), request.workload.seq_len, request.workload.global_batch});
  }
  OwnEvidence evidence = weigh_errors(errors);
  // A layout that was measured is predicted as measured. If all runs are of one workload, its other
  // layouts must take on the whole error too, or an untried neighbour would seem to beat the
  // measured ones.
  if (workloads.size() == 1)
    evidence.pace = std::exp(-std::reduce(errors.begin(), errors.end()) / length(errors));
  return evidence;
}

/// The factor that brings the link's best collective to the link's nominal rate.
double most_gain(const Link& link) {
  double best = link.default_efficiency;
  for (const auto& [kind, efficiency] : link.efficiencies) best = std::max(best, efficiency);
  return std::max(1.0, 1 / best);
}

/// Each knob is a factor on the cluster's present value. The stronger the evidence that the cluster
/// differs from its preset, the wider the priors of the time knobs.
void add_own_knobs(RunProblem& problem, const RunCase& run, const OwnEvidence& evidence) {
  const Cluster& cluster = run.request.cluster;
  const std::string& name = run.software.name;
  const double freedom = std::max(0.01, evidence.differs * evidence.differs);
  const auto add = [&](const RunKnob& knob, double spread, double most = 1e300) {
    problem.add_knob(knob, {"", 1, spread, 0, most}, 1, 1);
  };
  for_each_coefficient([&](Coefficient coefficient) {
    const double now = run.request.target[coefficient];
    // The pace and the hardware knobs, which are added below, stand in for these coefficients.
    if (now == 0 || coefficient == Coefficient::Matmul || coefficient == Coefficient::Jitter ||
        coefficient == Coefficient::Pace)
      return;
    const Unknown whole = coefficient_unknown(coefficient, now);
    add({Kind::Coefficient, name, coefficient},
        whole.spread * (is_of_memory(coefficient) ? 1 : kOwnSpread * freedom),
        std::max(1.0, whole.most / now));
  });
  problem.add_knob({Kind::Coefficient, name, Coefficient::Pace},
                   {"", evidence.pace, 0.03 * freedom}, 1, 1);
  add({Kind::Sustained}, 0.02 * freedom);
  if (cluster.devices > 1) add({Kind::NodeLinks}, 0.08 * freedom, most_gain(cluster.links.front()));
  if (crosses_nodes(cluster)) add({Kind::Network}, 0.3 * freedom, most_gain(cluster.links.back()));
}

/// The same for a run under a load. Deployments differ from the fitted ones by more than their runs
/// scatter, so their pace is free. A fit to three of them is then as good as their evidence.
void add_served_knobs(RunProblem& problem, const RunCase& run) {
  const std::string& name = run.software.name;
  constexpr double kShare = 0.5;  // of a coefficient's usual spread
  constexpr double kPaceSpread = 0.2;
  for_each_coefficient([&](Coefficient coefficient) {
    const double now = run.request.target[coefficient];
    if (run.request.target->owners[ordinal(coefficient)].empty() || now == 0) return;
    const Unknown whole = coefficient_unknown(coefficient, now);
    problem.add_knob({Kind::Coefficient, name, coefficient},
                     {"", 1, kShare * whole.spread, 0, std::max(1.0, whole.most / now)}, 1, 1);
  });
  problem.add_knob({Kind::Coefficient, name, Coefficient::Pace}, {"", 1, kPaceSpread}, 1, 1);
}

void add_warnings(const RunProblem& problem, const Cluster& cluster, RunFit& fit) {
  constexpr double kLargestError = 0.15;
  constexpr double kStrangePace = 2;
  for (const auto& [target, factors] : cluster.target_factors) {
    const auto pace = factors.find("pace");
    if (pace != factors.end() && std::max(pace->second, 1 / pace->second) > kStrangePace)
      fit.warnings.push_back(
          fmt::format("{} takes {:.3g} times as long here as elsewhere; check that times are in "
                      "seconds, and for the global batch",
                      target, pace->second));
  }
  if (fit.time.after > kLargestError)
    fit.warnings.push_back(fmt::format(
        "the runs' times are still missed by {:.0f}%, so ranges are too narrow; check their "
        "layouts, and time the links with nccl-tests",
        100 * fit.time.after));
  if (const int missed = problem.missed_out_of_memory(); missed > 0)
    fit.warnings.push_back(fmt::format(
        "{} of the runs that ran out of memory should have fitted, so the least of their needs now "
        "counts as the capacity under their target; check what else used the GPUs",
        missed));
}

RunFit fit_to_usable(Cluster& cluster, const std::vector<UsableRun>& runs,
                     const Reporter& reporter) {
  // The cluster takes its links from the largest run, which may state the network.
  cluster.links = std::ranges::max(runs, {}, [](const UsableRun& each) {
                    return each.run.request.cluster.devices;
                  }).run.request.cluster.links;
  RunProblem problem;
  std::map<std::string, OwnEvidence> evidence;
  for (const UsableRun& each : runs) {
    problem.add_run(each.run, each.source, weights_of(each, runs, true));
    if (each.run.served) {
      add_served_knobs(problem, each.run);
      continue;
    }
    const std::string& target = each.run.software.name;
    if (!evidence.contains(target)) evidence[target] = evidence_for(target, runs);
    add_own_knobs(problem, each.run, evidence[target]);
  }
  problem.fit(reporter);
  for (int index = 0; index < length(problem.knobs()); ++index) {
    const RunKnob& knob = problem.knobs()[index];
    const double factor = rounded(problem.values()[index]);
    constexpr double kLeastChange = 0.005;
    if (std::abs(factor - 1) < kLeastChange) continue;
    switch (knob.kind) {
      case Kind::Coefficient:
        cluster.target_factors[knob.owner]
            .try_emplace(std::string(name_of(knob.coefficient)), 1)
            .first->second *= factor;
        break;
      case Kind::Sustained: cluster.device.sustained_share *= factor; break;
      case Kind::NodeLinks: scale_rates(cluster.links.front(), factor); break;
      case Kind::Network: scale_rates(cluster.links.back(), factor); break;
    }
  }
  // Having a pace factor, even one of 1, records that the target has been timed on this cluster.
  for (const RunProblem::Error& error : problem.errors(false))
    cluster.target_factors[error.target].try_emplace("pace", 1);
  RunFit fit = summary_of(problem, length(runs));
  add_warnings(problem, cluster, fit);
  return fit;
}

/// Drops the remembered layouts, so that the fit sees the cost model's own errors.
Cluster without_measured(Cluster cluster) {
  cluster.measured = nullptr;
  return cluster;
}

void remember_run(Plan plan, const Software& software, const Observed& observed, Cluster& cluster) {
  plan.cluster = resized(without_measured(cluster), plan.cluster.devices);
  plan.target = fitted_target(software, plan.cluster);
  MeasuredLayout layout = measured_layout_of(plan);
  if (observed.fitted == false) {
    layout.failed_bytes = evaluate(std::move(plan)).prediction.fullest_stage().needed_bytes();
  } else {
    layout.seconds = observed.time_s.value_or(0);
    layout.first_token_s = observed.first_token_s.value_or(0);
  }
  add_measured_layout(layout, cluster);
}

}  // namespace

RunFit fit_to_runs(Cluster& cluster, const std::vector<RunLine>& lines, const RunReader& read_run,
                   const Reporter& reporter) {
  const std::vector<UsableRun> runs =
      usable_runs(lines, read_run, without_measured(cluster), reporter);
  RunFit fit = fit_to_usable(cluster, runs, reporter);
  for (const UsableRun& each : runs) {
    if (!each.run.served && each.run.request.cluster.devices <= largest_size(cluster))
      remember_run(plan_of(each.run.request).plan, each.run.software, each.run.observed, cluster);
  }
  return fit;
}

RunFit fit_to_served(Cluster& cluster, std::vector<RunCase> runs, const Reporter& reporter) {
  std::vector<UsableRun> usable;
  usable.reserve(runs.size());
  for (RunCase& run : runs) usable.push_back({std::move(run), "", std::nullopt});
  return fit_to_usable(cluster, usable, reporter);
}

RunFit fit_to_plan(Cluster& cluster, Plan plan, const Observed& observed,
                   const Reporter& reporter) {
  plan.cluster.measured = nullptr;
  const Software software = software_of(plan.target);
  const Prediction prediction = evaluate(plan).prediction;
  RunFit fit{1};
  if (!plan.target->traits.own_backend) {
    SearchRequest request = pinned_to(measured_layout_of(plan).launch,
                                      {plan.graph, plan.cluster, plan.target, plan.workload});
    request.pins.was_run = true;
    fit = fit_to_usable(cluster, {usable_run({request, software, "", observed}, "", prediction)},
                        reporter);
  } else if (observed.time_s) {
    // Without the timings of single instructions, a run of tp-plan's own backend can correct only
    // the overall pace.
    cluster.jitter =
        std::clamp(cluster.jitter * *observed.time_s / prediction.step_time_s, 0.01, 100.0);
  }
  remember_run(std::move(plan), software, observed, cluster);
  return fit;
}

}  // namespace tp_plan
