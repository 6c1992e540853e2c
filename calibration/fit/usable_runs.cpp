#include "calibration/fit/usable_runs.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/arithmetic.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

/// The standard deviation expected of the error of one independent observation.
constexpr double kRunDeviation = 0.04;
/// The same for inference in a fit to several sources, whose engines' releases and settings differ
/// in ways that they do not state.
constexpr double kEngineDeviation = 0.2;
/// The runs of one source share its quirks, so however many there are, together they count as this
/// many independent observations.
constexpr double kFactsOfSource = 24;
/// A source with fewer runs than this counts for proportionally less.
constexpr double kFullSource = 8;

ErrorChange change_of(std::vector<RunProblem::Error> errors) {
  std::map<std::string, double> counts;
  // Under a load the TPOT stands for a run, as the other figures hang on queues.
  std::erase_if(errors, [](const auto& error) { return error.kind > JobKind::Token; });
  for (const RunProblem::Error& error : errors) ++counts[error.source];
  ErrorChange change{length(errors)};
  for (const RunProblem::Error& error : errors) {
    const double weight = 1 / counts[error.source] / static_cast<double>(counts.size());
    change.before += weight * std::abs(std::expm1(error.before));
    change.after += weight * std::abs(std::expm1(error.after));
  }
  return change;
}

}  // namespace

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
      if (run.served) {
        usable.push_back({std::move(run), line.source, std::nullopt});
        continue;
      }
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

RunProblem::Weights weights_of(const UsableRun& one, const std::vector<UsableRun>& all,
                               bool of_one_cluster) {
  const double deviation =
      one.run.request.workload.inference && !of_one_cluster ? kEngineDeviation : kRunDeviation;
  const auto weight = [&](bool (*has)(const Observed&)) {
    const auto peers = std::ranges::count_if(all, [&](const UsableRun& other) {
      return other.source == one.source && has(other.run.observed);
    });
    const double facts =
        of_one_cluster ? 1 : kFactsOfSource / std::max(kFullSource, static_cast<double>(peers));
    return facts / (deviation * deviation);
  };
  return {weight([](const Observed& observed) {
            return observed.time_s || observed.first_token_s || observed.token_s ||
                   observed.tokens_per_s;
          }),
          weight([](const Observed& observed) { return observed.memory.has_value(); }),
          // A user's cluster records an out-of-memory run as a lower capacity, which holds for
          // every layout and target, so the coefficients need not explain it.
          of_one_cluster && one.run.observed.fitted == false
              ? 0
              : weight([](const Observed& /*observed*/) { return true; })};
}

RunFit summary_of(const RunProblem& problem, int runs) {
  return {runs, change_of(problem.errors(false)), change_of(problem.errors(true))};
}

double rounded(double value) { return std::stod(fmt::format("{:.4g}", value)); }

}  // namespace tp_plan
