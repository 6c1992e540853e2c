#include "planner/calibration/run_fit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "core/arithmetic.hpp"
#include "core/error.hpp"
#include "cost/cluster_presets.hpp"
#include "cost/error_range.hpp"
#include "cost/network.hpp"
#include "planner/calibration/run_problem.hpp"

namespace tp_plan {
namespace {

using Kind = RunKnob::Kind;

/// One fact about a cluster is expected to be this far from the model.
constexpr double kRunDeviation = 0.04;
/// The runs of a source share its quirks, so however many they are, they count as this many facts.
constexpr double kFactsOfSource = 24;
/// A source of fewer runs counts for less.
constexpr double kFullSource = 8;
/// A single cluster is nearer to the fitted figures than those are to their priors.
constexpr double kOwnSpread = 0.25;

/// How far a figure may be from its prior, and what it cannot be.
Unknown figure_unknown(std::string name, Figure figure, double prior) {
  if (figure == Figure::Matmul) return {std::move(name), prior, 0.05};
  if (figure == Figure::Pace) return {std::move(name), prior, 0.3};
  if (figure == Figure::Network) return {std::move(name), prior, 0.5, 1};
  if (figure < Figure::Elementwise) return {std::move(name), prior, 0.3, 0.7};
  if (is_exposed_share(figure)) return {std::move(name), prior, 0.5, 0, 1};
  return {std::move(name), prior, figure < Figure::TensorExposed ? 0.5 : 0.8};
}

struct UsableRun {
  RunCase run;
  std::string source;
};

std::vector<UsableRun> usable_runs(const std::vector<RunLine>& lines,
                                   const std::optional<Cluster>& own, const Reporter& reporter) {
  std::vector<UsableRun> usable;
  std::string first_fault;
  for (const RunLine& line : lines) {
    try {
      RunCase run = read_run(line, own);
      if (!run.observed.fitted)
        throw InputError(line.id + ": measured: is missing", "state what the run measured");
      if (!run.request.cluster.target)
        throw InputError(line.id + ": software.target: is native",
                         "give the stats file of `tp-plan run`, which has every step's time");
      if (!own && run.gpu.empty())
        throw InputError(line.id + ": cluster: names no preset",
                         R"(write {"gpu": "h100", "gpus": 8})");
      static_cast<void>(plan_of(line, run));
      usable.push_back({std::move(run), line.source});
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
void for_each_figure(const Visit& visit) {
  for (std::size_t index = 0; index < kEnumSize<Figure>; ++index) visit(static_cast<Figure>(index));
}

/// Each is a factor on what the cluster has now.
void add_own_knobs(RunProblem& problem, const RunCase& run) {
  const Cluster& cluster = run.request.cluster;
  const std::string& name = run.software.name;
  for_each_figure([&](Figure figure) {
    const double now = figure_of(cluster, figure);
    // Their like among the hardware's knobs serve every target.
    if (now == 0 || figure == Figure::Matmul || figure == Figure::Jitter ||
        figure == Figure::Network)
      return;
    const Unknown whole = figure_unknown(fmt::format("{} {}", name, name_of(figure)), figure, now);
    problem.add_knob({Kind::Figure, name, figure},
                     {whole.name, 1, whole.spread * kOwnSpread, 0, std::max(1.0, whole.most / now)},
                     1);
  });
  problem.add_knob({Kind::Sustained}, {"sustained arithmetic", 1, 0.02}, 1);
  if (cluster.devices > 1)
    problem.add_knob({Kind::NodeLinks}, {cluster.links.front().name + " links", 1, 0.08}, 1);
  if (crosses_nodes(cluster))
    problem.add_knob({Kind::Network}, {cluster.links.back().name + " links", 1, 0.3}, 1);
}

/// The nearest relative that states its own limit of power, and that figure.
std::pair<std::string, double> sustained_prior(std::string gpu) {
  for (;; gpu = cluster_presets()[gpu]["preset"].text()) {
    const JsonNode preset = cluster_presets()[gpu];
    if (preset.has("device") && preset["device"].has("sustained_share"))
      return {gpu, preset["device"]["sustained_share"].number(0, 1)};
  }
}

void add_preset_knobs(RunProblem& problem, const RunCase& run) {
  const Cluster& cluster = run.request.cluster;
  const Target prior = prior_target(run.software, cluster);
  for_each_figure([&](Figure figure) {
    const std::string& owner = prior.owners[ordinal(figure)];
    if (owner.empty()) return;
    problem.add_knob(
        {Kind::Figure, owner, figure},
        figure_unknown(fmt::format("{} {}", owner, name_of(figure)), figure, prior[figure]),
        figure_of(cluster, figure));
  });
  const auto [gpu, share] = sustained_prior(run.gpu);
  problem.add_knob({Kind::Sustained, gpu}, {gpu + " sustained_share", share, 0.1, 0, 1},
                   cluster.device.sustained_share);
}

using Errors = std::vector<RunProblem::Error>;

/// Each source counts alike.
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

/// The size that most errors stay below.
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

/// The share of a fact that a run's time is, and that its memory is.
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
      weight([](const Observed& /*observed*/) { return true; })};
}

}  // namespace

RunFit fit_to_runs(Cluster& cluster, const std::vector<RunLine>& lines, const Reporter& reporter) {
  const std::vector<UsableRun> runs = usable_runs(lines, cluster, reporter);
  // What the runs state of their network is that of the cluster.
  cluster.links = std::ranges::max(runs, {}, [](const UsableRun& each) {
                    return each.run.request.cluster.devices;
                  }).run.request.cluster.links;
  RunProblem problem;
  for (const UsableRun& each : runs) {
    problem.add_run(each.run, each.source, weights_of(each, runs, true));
    add_own_knobs(problem, each.run);
  }
  problem.fit(reporter);
  for (int index = 0; index < length(problem.knobs()); ++index) {
    const RunKnob& knob = problem.knobs()[index];
    const double factor = rounded(problem.values()[index]);
    if (factor == 1) continue;
    switch (knob.kind) {
      case Kind::Figure:
        cluster.target_factors[knob.owner]
            .try_emplace(std::string(name_of(knob.figure)), 1)
            .first->second *= factor;
        break;
      case Kind::Sustained: cluster.device.sustained_share *= factor; break;
      case Kind::NodeLinks: scale_rates(cluster.links.front(), factor); break;
      case Kind::Network: scale_rates(cluster.links.back(), factor); break;
    }
  }
  // Even an empty entry says that the target has run here.
  for (const RunProblem::Error& error : problem.errors(false)) cluster.target_factors[error.target];
  return summary_of(problem, length(runs));
}

RunFit fit_presets_to_runs(Json& document, const std::vector<RunLine>& lines,
                           const Reporter& reporter) {
  const std::vector<UsableRun> runs = usable_runs(lines, std::nullopt, reporter);
  RunProblem problem;
  for (const UsableRun& each : runs) {
    problem.add_run(each.run, each.source, weights_of(each, runs, false));
    add_preset_knobs(problem, each.run);
  }
  problem.fit(reporter);
  document = {{"runs", runs.size()}, {"errors", errors_json(problem)}};
  for (int index = 0; index < length(problem.knobs()); ++index) {
    const auto& [kind, owner, figure] = problem.knobs()[index];
    const double value = rounded(problem.values()[index]);
    if (kind == Kind::Figure) document["targets"][owner][std::string(name_of(figure))] = value;
    if (kind == Kind::Sustained) document["gpus"][owner]["device"]["sustained_share"] = value;
  }
  return summary_of(problem, length(runs));
}

}  // namespace tp_plan
