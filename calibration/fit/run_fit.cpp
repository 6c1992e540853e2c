#include "calibration/fit/run_fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "calibration/fit/own_evidence.hpp"
#include "calibration/fit/run_problem.hpp"
#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "cost/error_range.hpp"
#include "cost/fits.hpp"
#include "cost/hardware/cluster_presets.hpp"
#include "cost/hardware/network.hpp"
#include "planner/measured_plans.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

using Kind = RunKnob::Kind;

/// The standard deviation expected of the error of one independent observation.
constexpr double kRunDeviation = 0.04;
/// The runs of one source share its quirks, so however many there are, together they count as this
/// many independent observations.
constexpr double kFactsOfSource = 24;
/// A source with fewer runs than this counts for proportionally less.
constexpr double kFullSource = 8;
/// Narrows the priors of the time coefficients on a user's cluster, which is closer to the fitted
/// values than those are to their own priors. Memory readings have no noise, so the priors of the
/// memory coefficients are not narrowed.
constexpr double kOwnSpread = 0.25;

/// The prior standard deviation of a coefficient's logarithm. It is smallest for coefficients that
/// kernel timings already constrain. If those were left free, they would absorb one model's quirks
/// and predict the other models worse.
double prior_spread_of(Coefficient coefficient) {
  using enum Coefficient;
  switch (coefficient) {
    case Matmul: return 0.05;
    case ExpertMatmul:
    case Fp8Matmul:
    case DecodeAttention: return 0.1;
    case HostOptimizer: return 0.6;
    case ExpertExchange: return 0.2;
    case Jitter: return 0.25;
    case Network: return 0.5;
    case ZeroExchange:
    case GradientExchange: return 0.6;
    default: break;
  }
  if (coefficient < Elementwise) return 0.3;
  if (coefficient < TensorExposed || (coefficient >= KernelHost && coefficient < StepStall))
    return 0.4;
  return is_of_memory(coefficient) ? 0.8 : 1;
}

/// The unknown for a coefficient, with the bounds that it cannot physically pass.
Unknown coefficient_unknown(Coefficient coefficient, double prior) {
  Unknown unknown{"", prior, prior_spread_of(coefficient)};
  if (coefficient < Coefficient::Elementwise)
    unknown.least = coefficient == Coefficient::Network ? 1 : 0.7;
  if (is_exposed_share(coefficient)) unknown.most = 1;
  return unknown;
}

struct UsableRun {
  RunCase run;
  std::string source;
  std::optional<double> time_error;  // The logarithm of predicted over measured, before the fit.
};

UsableRun usable_run(RunCase run, std::string source, const Prediction& prediction) {
  std::optional<double> error;
  if (run.observed.first_token_s && prediction.generation)
    error = std::log(prediction.generation->first_token_s / *run.observed.first_token_s);
  if (run.observed.time_s) error = std::log(prediction.step_time_s / *run.observed.time_s);
  return {std::move(run), std::move(source), error};
}

std::vector<UsableRun> usable_runs(const std::vector<RunLine>& lines, const RunReader& read_run,
                                   const std::optional<Cluster>& own, const Reporter& reporter) {
  std::vector<UsableRun> usable;
  std::string first_fault;
  for (const RunLine& line : lines) {
    try {
      RunCase run = read_run(line, own);
      if (!run.observed.fitted)
        throw InputError(line.id + ": measured: is missing", "state what the run measured");
      if (run.request.target->traits.own_backend)
        throw InputError(line.id + ": software.target: is native",
                         "give the stats file of `tp-plan run`, which has every step's time");
      if (!own && run.gpu.empty())
        throw InputError(line.id + ": cluster: names no preset",
                         R"(write {"gpu": "h100", "gpus": 8})");
      const Prediction prediction = plan_of(line, run).prediction;
      usable.push_back(usable_run(std::move(run), line.source, prediction));
    } catch (const InputError& error) {
      if (first_fault.empty()) first_fault = error.what();
      reporter.note(fmt::format("run {} is left out: {}", line.id, error.what()));
    }
  }
  if (usable.empty()) throw InputError("no run can be fitted to. " + first_fault);
  return usable;
}

bool crosses_nodes(const Cluster& cluster) {
  return cluster.links.size() > 1 && !cluster.spans_all(cluster.links.front());
}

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
        coefficient == Coefficient::Network || coefficient == Coefficient::Pace)
      return;
    const Unknown whole = coefficient_unknown(coefficient, now);
    add({Kind::Coefficient, name, coefficient},
        whole.spread * (is_of_memory(coefficient) ? 1 : kOwnSpread * freedom),
        std::max(1.0, whole.most / now));
  });
  problem.add_knob({Kind::Coefficient, name, Coefficient::Pace},
                   {"", evidence.pace, 0.03 * freedom}, 1, 1);
  add({Kind::Sustained}, 0.02 * freedom);
  if (cluster.devices > 1) add({Kind::NodeLinks}, 0.08 * freedom);
  if (crosses_nodes(cluster)) add({Kind::Network}, 0.3 * freedom);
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

/// The nearest preset, from `gpu` up through its bases, that states a sustained share, and that
/// share.
std::pair<std::string, double> sustained_prior(std::string gpu) {
  for (;; gpu = cluster_presets()[gpu]["preset"].text()) {
    const JsonNode preset = cluster_presets()[gpu];
    if (preset.has("device") && preset["device"].has("sustained_share"))
      return {gpu, preset["device"]["sustained_share"].number(0, 1)};
  }
}

/// Whether a file of that target states the coefficient: its own, a program's or a variant's.
bool is_owned_by(const std::string& target, const std::string& owner) {
  return owner.substr(0, owner.find_first_of("-/")) == target;
}

/// The present fit, less what a fit of only that target replaces.
Json fit_without(const std::string& target) {
  Json document = run_fit().value();
  for (const std::string& owner : run_fit()["targets"].keys()) {
    if (is_owned_by(target, owner)) document["targets"].erase(owner);
  }
  for (const std::string& gpu : run_fit()["gpus"].keys()) {
    if (preset_cluster(gpu, 1).device.basis == Basis::Datasheet) document["gpus"].erase(gpu);
  }
  return document;
}

void add_preset_knobs(RunProblem& problem, const RunCase& run,
                      const std::optional<std::string>& only) {
  const Cluster& cluster = run.request.cluster;
  const Target prior = prior_target(run.software, cluster);
  for_each_coefficient([&](Coefficient coefficient) {
    const std::string& owner = prior.owners[ordinal(coefficient)];
    if (owner.empty() || (only && !is_owned_by(*only, owner))) return;
    problem.add_knob({Kind::Coefficient, owner, coefficient},
                     coefficient_unknown(coefficient, prior[coefficient]),
                     run.request.target[coefficient], prior[coefficient]);
  });
  auto [gpu, share] = sustained_prior(run.gpu);
  if (only && cluster.device.basis != Basis::Datasheet) return;
  if (only) gpu = canonical_preset(run.gpu).value_or(gpu);
  // Less is known of a GPU without timings, and a desktop card may boost above its rated clock.
  const Unknown sustained = only ? Unknown{"", share, 0.2, 0, 1.1} : Unknown{"", share, 0.1, 0, 1};
  problem.add_knob({Kind::Sustained, gpu}, sustained, cluster.device.sustained_share, share);
}

using Errors = std::vector<RunProblem::Error>;

/// The absolute errors, weighted so that every source counts equally.
std::vector<std::pair<double, double>> sizes_and_weights(const Errors& errors,
                                                         double RunProblem::Error::* which) {
  std::map<std::string, int> counts;
  for (const RunProblem::Error& error : errors) ++counts[error.source];
  std::vector<std::pair<double, double>> sizes;
  for (const RunProblem::Error& error : errors)
    sizes.emplace_back(std::abs(std::expm1(error.*which)),
                       1.0 / counts[error.source] / static_cast<double>(counts.size()));
  return sizes;
}

ErrorChange change_of(const Errors& errors) {
  const auto mean = [&](double RunProblem::Error::* which) {
    double sum = 0;
    for (const auto& [size, weight] : sizes_and_weights(errors, which)) sum += size * weight;
    return sum;
  };
  return {length(errors), mean(&RunProblem::Error::before), mean(&RunProblem::Error::after)};
}

double rounded(double value) { return std::stod(fmt::format("{:.4g}", value)); }

/// A bound that most of the absolute errors stay below.
double usual_bound(const Errors& errors, double RunProblem::Error::* which) {
  std::vector<std::pair<double, double>> sizes = sizes_and_weights(errors, which);
  std::ranges::sort(sizes);
  double passed = 0;
  for (const auto& [size, weight] : sizes) {
    passed += weight;
    if (passed >= kRangeCoverage) return rounded(size);
  }
  return 0;
}

Json ranges_json(const Errors& errors) {
  return {{"known_cluster", usual_bound(errors, &RunProblem::Error::after)},
          {"new_cluster", usual_bound(errors, &RunProblem::Error::left_out)}};
}

Json errors_json(const RunProblem& problem) {
  std::array<Errors, 2> by_task;
  for (const RunProblem::Error& error : problem.errors(false)) {
    const bool serves = prior_target({error.target}).rules.tasks[0] == "infer";
    by_task[serves ? 1 : 0].push_back(error);
  }
  return {{"train", ranges_json(by_task[0])},
          {"infer", ranges_json(by_task[1])},
          {"memory", ranges_json(problem.errors(true))}};
}

RunFit summary_of(const RunProblem& problem, int runs) {
  return {runs, change_of(problem.errors(false)), change_of(problem.errors(true))};
}

/// The weights of a run's time, of its memory reading, and of whether it fitted in memory.
RunProblem::Weights weights_of(const UsableRun& one, const std::vector<UsableRun>& all,
                               bool of_one_cluster) {
  const auto weight = [&](bool (*has)(const Observed&)) {
    const auto peers = std::ranges::count_if(all, [&](const UsableRun& other) {
      return other.source == one.source && has(other.run.observed);
    });
    const double facts =
        of_one_cluster ? 1 : kFactsOfSource / std::max(kFullSource, static_cast<double>(peers));
    return facts / (kRunDeviation * kRunDeviation);
  };
  return {
      weight([](const Observed& observed) { return observed.time_s || observed.first_token_s; }),
      weight([](const Observed& observed) { return observed.memory.has_value(); }),
      // A user's cluster records an out-of-memory run as a lower capacity, which holds for every
      // layout and target, so the coefficients need not explain it.
      of_one_cluster && one.run.observed.fitted == false
          ? 0
          : weight([](const Observed& /*observed*/) { return true; })};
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
    if (each.run.request.cluster.devices <= largest_size(cluster))
      remember_run(plan_of(each.run.request).plan, each.run.software, each.run.observed, cluster);
  }
  return fit;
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

RunFit fit_presets_to_runs(Json& document, const std::vector<RunLine>& lines,
                           const RunReader& read_run, const std::optional<std::string>& only,
                           const Reporter& reporter) {
  const std::vector<UsableRun> runs = usable_runs(lines, read_run, std::nullopt, reporter);
  RunProblem problem;
  for (const UsableRun& each : runs) {
    problem.add_run(each.run, each.source, weights_of(each, runs, false));
    add_preset_knobs(problem, each.run, only);
  }
  problem.fit(reporter);
  document =
      only ? fit_without(*only) : Json{{"runs", runs.size()}, {"errors", errors_json(problem)}};
  for (int index = 0; index < length(problem.knobs()); ++index) {
    const auto& [kind, owner, coefficient] = problem.knobs()[index];
    const double value = rounded(problem.values()[index]);
    if (kind == Kind::Coefficient)
      document["targets"][owner][std::string(name_of(coefficient))] = value;
    if (kind == Kind::Sustained) document["gpus"][owner]["device"]["sustained_share"] = value;
  }
  return summary_of(problem, length(runs));
}

}  // namespace tp_plan
