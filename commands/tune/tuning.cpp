#include "commands/tune/tuning.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "calibration/fit/stats_fit.hpp"
#include "commands/common/plans.hpp"
#include "commands/common/timed_run.hpp"
#include "commands/compare/comparison.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"

namespace tp_plan {

Tuning tune(SearchRequest request, std::vector<Candidate> candidates, const TuneOptions& options,
            const ExecutionContext& context, const Reporter& reporter) {
  std::vector<std::vector<TimedPlan>> rounds;
  for (int round = 1;; ++round) {
    const Reporter in_round{[&](const std::string& text) {
                              reporter.progress(fmt::format("round {}: {}", round, text));
                            },
                            reporter.note};
    std::vector<Plan> plans;
    plans.reserve(candidates.size());
    for (const Candidate& candidate : candidates) plans.push_back(candidate.plan);
    const std::vector<Measurements> runs = measure_in_turn(plans, options.steps, context, in_round);
    std::vector<TimedPlan>& trials = rounds.emplace_back();
    for (std::size_t i = 0; i < runs.size(); ++i) {
      trials.push_back({plans[i], candidates[i].prediction.step_time_s, runs[i].step_time_s(),
                        step_spread(runs[i]),
                        request.goal.strain({runs[i].first_token_s(), runs[i].token_s()}) <= 1});
    }
    request.cluster = calibrated(request.cluster, runs);

    const TimedPlan& fastest = *std::ranges::min_element(trials, {}, [](const TimedPlan& trial) {
      return std::pair(!trial.keeps_limits, trial.measured_s);
    });
    const bool keeps_limits = fastest.keeps_limits;
    const double measured_s = fastest.measured_s;
    const Plan winner = on_cluster(fastest.plan, request.cluster);
    Candidate best{winner, predict(lower(winner), winner.platform())};
    candidates = search(request, in_round).ranked;
    const auto fingerprint = [](const Candidate& candidate) {
      return plan_fingerprint(candidate.plan);
    };
    const bool settled =
        candidates.empty() ||
        std::ranges::count(runs, fingerprint(candidates[0]), &Measurements::plan_fingerprint) > 0;
    if (settled || round == options.rounds)
      return {std::move(rounds), std::move(best), measured_s, settled, keeps_limits};
    // The winner runs again in the next round, since only plans that were measured together can be
    // compared.
    if (std::ranges::count(candidates, fingerprint(best), fingerprint) == 0)
      candidates.push_back(std::move(best));
  }
}

}  // namespace tp_plan
