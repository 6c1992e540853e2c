#include "calibration/fit/preset_run_fit.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <span>

#include "calibration/fit/run_priors.hpp"
#include "calibration/fit/usable_runs.hpp"
#include "core/arithmetic.hpp"
#include "cost/error_range.hpp"
#include "cost/hardware/cluster_presets.hpp"

namespace tp_plan {
namespace {

using Error = RunProblem::Error;
using Errors = std::vector<Error>;

/// The nearest preset, from `gpu` up through its bases, that states a sustained share, and that
/// share.
std::pair<std::string, double> sustained_prior(std::string gpu) {
  for (;; gpu = cluster_presets()[gpu]["preset"].text()) {
    const JsonNode preset = cluster_presets()[gpu];
    if (preset.has("device") && preset["device"].has("sustained_share"))
      return {gpu, preset["device"]["sustained_share"].number(0, 1)};
  }
}

void add_preset_knobs(RunProblem& problem, const RunCase& run) {
  // Few sources measure each serving engine, so a loose prior would let one source's quirks pass
  // for the engine's.
  constexpr double kEngineSpread = 0.2;
  const Cluster& cluster = run.request.cluster;
  const Target prior = prior_target(run.software, cluster);
  for (std::size_t index = 0; index < prior.owners.size(); ++index) {
    const auto coefficient = static_cast<Coefficient>(index);
    if (prior.owners[index].empty()) continue;
    Unknown unknown = coefficient_unknown(coefficient, prior[coefficient]);
    if (run.request.workload.inference) unknown.spread = std::min(unknown.spread, kEngineSpread);
    problem.add_knob({RunKnob::Kind::Coefficient, prior.owners[index], coefficient}, unknown,
                     run.request.target[coefficient], prior[coefficient]);
  }
  // Decoding is bound by memory, so a load says little of a GPU's arithmetic.
  if (run.served) return;
  const auto [gpu, share] = sustained_prior(run.gpu);
  problem.add_knob({RunKnob::Kind::Sustained, gpu}, sustained_unknown(cluster.device, share),
                   cluster.device.sustained_share, share);
}

/// Every trial simulates each load again, and a source's further runs add nothing to its weight. So
/// of the runs under a load, a large source keeps an evenly spaced choice.
std::vector<UsableRun> thinned(std::vector<UsableRun> runs) {
  constexpr int kMostOfSource = 64;
  std::map<std::string, int> counts;
  for (const UsableRun& each : runs) counts[each.source] += each.run.served ? 1 : 0;
  std::map<std::string, int> passed;
  std::vector<UsableRun> kept;
  for (UsableRun& each : runs) {
    if (!each.run.served ||
        (passed[each.source]++ * kMostOfSource) % counts[each.source] < kMostOfSource)
      kept.push_back(std::move(each));
  }
  return kept;
}

/// The least size that is at least as large as the covered share of the errors' sizes. Every source
/// counts equally, unless it has very few runs.
template <class Size>
double usual_bound(const Errors& errors, const Size& size_of, double coverage = kRangeCoverage) {
  constexpr double kFullSource = 5;
  std::map<std::string, double> counts;
  for (const Error& error : errors) ++counts[error.source];
  std::vector<std::pair<double, double>> sizes;
  double total = 0;
  for (const Error& error : errors)
    total +=
        sizes.emplace_back(size_of(error), 1 / std::max(kFullSource, counts[error.source])).second;
  std::ranges::sort(sizes);
  double passed = 0;
  for (const auto& [size, weight] : sizes) {
    passed += weight / total;
    if (passed >= coverage) return rounded(size);
  }
  return 0;
}

/// Calibration finds a cluster's pace, so what remains of a source's errors is their scatter.
Json time_ranges(const Errors& errors) {
  std::map<std::string, std::vector<double>> by_source;
  for (const Error& error : errors) by_source[error.source].push_back(error.left_out);
  std::map<std::string, double> paces;
  for (auto& [source, own] : by_source) paces[source] = median(own);
  const auto known = [&](const Error& error) {
    return std::expm1(std::abs(error.left_out - paces[error.source]));
  };
  // The range adds the other doubts in quadrature, so this is what must remain beside them.
  const auto unknown = [](const Error& error) {
    const double size = std::expm1(std::abs(error.left_out));
    return std::sqrt(std::max(0.0, (size * size) - (error.doubt * error.doubt)));
  };
  const double scatter = usual_bound(errors, known);
  return {{"known_cluster", scatter},
          {"new_cluster", std::max(scatter, usual_bound(errors, unknown))}};
}

Json errors_json(const RunProblem& problem, const std::optional<std::string>& left_out) {
  const auto is_kept = [&](const Error& error) { return error.source != left_out; };
  Json all;
  for (std::size_t index = 0; index < kEnumSize<JobKind>; ++index) {
    const auto kind = static_cast<JobKind>(index);
    Errors own;
    std::ranges::copy_if(problem.errors(false), std::back_inserter(own),
                         [&](const Error& error) { return error.kind == kind && is_kept(error); });
    all[std::string(name_of(kind))] = time_ranges(own);
  }
  Errors memory;
  std::ranges::copy_if(problem.errors(true), std::back_inserter(memory), is_kept);
  // Headroom guards only against a need that is predicted too low, which is one tail of the range.
  const auto bound = [&](double Error::* which) {
    const auto shortfall = [=](const Error& error) {
      return std::max(0.0, std::expm1(-(error.*which)));
    };
    return usual_bound(memory, shortfall, (1 + kRangeCoverage) / 2);
  };
  all["memory"] = {{"known_cluster", bound(&Error::after)},
                   {"new_cluster", bound(&Error::left_out)}};
  return all;
}

Json fit_json(const RunProblem& problem, std::span<const double> values, Json errors) {
  Json document = {{"errors", std::move(errors)}};
  for (int index = 0; index < length(problem.knobs()); ++index) {
    const auto& [kind, owner, coefficient] = problem.knobs()[index];
    const double value = rounded(values[index]);
    if (kind == RunKnob::Kind::Coefficient)
      document["targets"][owner][std::string(name_of(coefficient))] = value;
    if (kind == RunKnob::Kind::Sustained)
      document["gpus"][owner]["device"]["sustained_share"] = value;
  }
  return document;
}

}  // namespace

RunFit fit_presets_to_runs(Json& document, Json& without, const std::vector<RunLine>& lines,
                           const RunReader& read_run, const Reporter& reporter) {
  const std::vector<UsableRun> runs = thinned(usable_runs(lines, read_run, std::nullopt, reporter));
  RunProblem problem;
  for (const UsableRun& each : runs) {
    problem.add_run(each.run, each.source, weights_of(each, runs, false));
    add_preset_knobs(problem, each.run);
  }
  problem.fit(reporter);
  document = fit_json(problem, problem.values(), errors_json(problem, std::nullopt));
  for (const auto& [source, values] : problem.values_without())
    without[source] = fit_json(problem, values, errors_json(problem, source));
  return summary_of(problem, length(runs));
}

}  // namespace tp_plan
