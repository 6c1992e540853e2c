#include "calibration/fit/run_problem.hpp"

#include <algorithm>
#include <cmath>

#include "calibration/served_run.hpp"
#include "core/arithmetic.hpp"
#include "core/parallel.hpp"
#include "cost/hardware/network.hpp"
#include "planner/confidence.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/sample_lengths.hpp"
#include "simulator/memory_curve.hpp"

namespace tp_plan {
namespace {

/// Beyond this, an error counts linearly, as in the mean error that users are shown.
constexpr double kRunOutlier = 0.02;
// A prediction of whether a run fits counts as wrong unless the predicted need is this far on the
// right side of the device's memory. Running out of memory costs a user more than a refusal does,
// so it has the wider margin and the larger weight.
constexpr double kOutOfMemoryMargin = 0.02;
constexpr double kVerdictWeight = 4;
constexpr double kOutOfMemoryWeight = 12;

/// A small change can move a request into another batch, so a load's figures are smooth only over
/// a wider step.
constexpr double kServedSlopeStep = 0.1;

/// A figure of a run under a load, and the weight of its error.
struct ServedFigure {
  std::optional<double> Observed::* figure;
  JobKind kind;
  double weight;
};

/// The TTFT scatters far more than the TPOT does, and the throughput follows from those two. Under
/// an open load it says little of the server.
std::vector<ServedFigure> figures_of(const Observed& observed, const Load& load) {
  std::vector<ServedFigure> figures;
  if (observed.token_s && load.output_len > 1)
    figures.push_back({&Observed::token_s, JobKind::Token, 1});
  if (observed.first_token_s)
    figures.push_back({&Observed::first_token_s, JobKind::FirstToken, 0.25});
  if (observed.tokens_per_s && !load.is_open())
    figures.push_back({&Observed::tokens_per_s, JobKind::Throughput, figures.empty() ? 1 : 0.1});
  return figures;
}

bool is_memory_knob(const RunKnob& knob) {
  return knob.kind == RunKnob::Kind::Coefficient && is_of_memory(knob.coefficient);
}

/// The best values without the left-out residuals, for the model as linearised around `best`.
std::vector<double> best_without(const std::vector<bool>& is_left_out,
                                 const std::vector<Residual>& at_best, std::span<const double> best,
                                 const std::vector<Unknown>& unknowns) {
  const auto linear = [&](std::span<const double> values, bool /*slopes*/) {
    std::vector<Residual> moved = at_best;
    for (int index = 0; index < length(moved); ++index) {
      for (const auto& [unknown, slope] : moved[index].slopes)
        moved[index].error += slope * std::log(values[unknown] / best[unknown]);
      if (is_left_out[index]) moved[index].weight = 0;
    }
    return moved;
  };
  return fit_least_squares(unknowns, linear, {kRunOutlier});
}

}  // namespace

void RunProblem::add_run(RunCase run, std::string source, const Weights& weights) {
  entries_.push_back({std::move(run), std::move(source), weights});
}

void RunProblem::add_knob(const RunKnob& knob, const Unknown& unknown, double base, double start) {
  const auto index = static_cast<int>(std::ranges::find(knobs_, knob) - knobs_.begin());
  if (index == length(knobs_)) {
    knobs_.push_back(knob);
    unknowns_.push_back(unknown);
    values_.push_back(start);
  }
  entries_.back().uses.push_back({index, base});
}

RunProblem::Trial RunProblem::trial_at(const Entry& entry, std::span<const double> values) const {
  Cluster cluster = entry.run.request.cluster;
  Target target = *entry.run.request.target;
  for (const auto& [unknown, base] : entry.uses) {
    const RunKnob& knob = knobs_[unknown];
    const double factor = values[unknown] / base;
    switch (knob.kind) {
      case RunKnob::Kind::Coefficient:
        target.coefficients[ordinal(knob.coefficient)] *= factor;
        break;
      case RunKnob::Kind::Sustained: cluster.device.sustained_share *= factor; break;
      case RunKnob::Kind::NodeLinks: scale_rates(cluster.links.front(), factor); break;
      case RunKnob::Kind::Network: scale_rates(cluster.links.back(), factor); break;
    }
  }
  return {std::move(cluster), SharedTarget(std::move(target))};
}

std::vector<double> RunProblem::time_errors(const Entry& entry, const Trial& trial) {
  const Observed& observed = entry.run.observed;
  std::vector<double> errors;
  if (entry.served) {
    const Observed predicted = served_figures(entry.served->predict(trial.cluster, trial.target));
    for (const ServedFigure& each : figures_of(observed, entry.served->plan().load))
      errors.push_back(
          std::log((predicted.*each.figure).value() / (observed.*each.figure).value()));
    return errors;
  }
  if (!observed.time_s && !observed.first_token_s) return errors;
  const ElapsedTimes times = elapsed_times(entry.program, trial.platform());
  if (observed.time_s) errors.push_back(std::log(times.step_time_s / *observed.time_s));
  if (observed.first_token_s && times.first_token_s > 0)
    errors.push_back(std::log(times.first_token_s / *observed.first_token_s));
  return errors;
}

/// The first error is that of whether the run fits. That of its memory reading follows, if it has
/// one.
std::vector<double> RunProblem::memory_errors(const Entry& entry, const Trial& trial) {
  const Observed& observed = entry.run.observed;
  if (!entry.plan || !observed.fitted) return {};
  // The plan is lowered again, because some coefficients set the sizes of buffers.
  Plan plan = *entry.plan;
  plan.cluster = trial.cluster;
  // The search may have chosen a setting, so the plan keeps its own target but for the knobs.
  Target target = *plan.target;
  target.coefficients = trial.target->coefficients;
  plan.target = SharedTarget(std::move(target));
  const Program program = lower(plan, {.labels_operators = false});
  std::vector<StageMemory> stages;
  stages.reserve(program.stage_programs.size());
  for (const StageProgram& stage_program : program.stage_programs)
    stages.push_back(stage_memory(stage_program, live_ranges(stage_program), trial.platform()));
  const StageMemory fullest = std::ranges::min(stages, {}, &StageMemory::spare_bytes);
  const double over = std::log(static_cast<double>(fullest.needed_bytes()) /
                               static_cast<double>(fullest.capacity_bytes));
  std::vector errors = {*observed.fitted ? std::max(0.0, over)
                                         : std::min(0.0, over - kOutOfMemoryMargin)};
  if (observed.memory)
    errors.push_back(std::log(observed.memory->predicted_bytes(stages) / observed.memory->bytes));
  return errors;
}

std::vector<double> RunProblem::errors_at(const Entry& entry, bool of_memory, const Trial& trial) {
  return of_memory ? memory_errors(entry, trial) : time_errors(entry, trial);
}

void RunProblem::add_slopes(const Entry& entry, bool of_memory, std::span<const double> values,
                            std::vector<Residual>& residuals) const {
  const double step = entry.served ? kServedSlopeStep : kSlopeStep;
  std::vector<double> moved(values.begin(), values.end());
  for (const auto& [unknown, base] : entry.uses) {
    if (is_memory_knob(knobs_[unknown]) != of_memory) continue;
    // The difference is taken downward, because a share cannot exceed 1.
    moved[unknown] *= std::exp(-step);
    const std::vector<double> errors = errors_at(entry, of_memory, trial_at(entry, moved));
    moved[unknown] = values[unknown];
    for (int index = 0; index < length(residuals); ++index) {
      if (const double fall = residuals[index].error - errors[index]; fall != 0)
        residuals[index].slopes.emplace_back(unknown, fall / step);
    }
  }
}

std::vector<Residual> RunProblem::residuals_of(const Entry& entry, bool of_memory,
                                               std::span<const double> values, bool slopes) const {
  std::vector<Residual> residuals;
  for (const double error : errors_at(entry, of_memory, trial_at(entry, values)))
    residuals.push_back({error, of_memory ? entry.weights.memory : entry.weights.time});
  if (residuals.empty()) return residuals;
  if (of_memory)
    residuals[0].weight = entry.weights.verdict *
                          (entry.run.observed.fitted == true ? kVerdictWeight : kOutOfMemoryWeight);
  if (!entry.served) {
    // A correct prediction of whether the run fits has no slope.
    if (slopes && (!of_memory || residuals.size() > 1 || residuals[0].error != 0))
      add_slopes(entry, of_memory, values, residuals);
    return residuals;
  }
  // Each slope takes a simulation of the whole load, so they are found at the priors, and once more
  // near the best values.
  if (slopes && entry.sloped.empty()) add_slopes(entry, false, values, entry.sloped = residuals);
  const std::vector<ServedFigure> figures =
      figures_of(entry.run.observed, entry.served->plan().load);
  for (int index = 0; index < length(residuals); ++index) {
    residuals[index].weight *= figures[index].weight;
    if (slopes) residuals[index].slopes = entry.sloped[index].slopes;
  }
  return residuals;
}

RunProblem::Outcome RunProblem::outcome(bool of_memory, std::span<const double> values,
                                        bool slopes) const {
  std::vector<std::vector<Residual>> each(entries_.size());
  for_each_in_parallel(length(entries_), [&](int index) {
    each[index] = residuals_of(entries_[index], of_memory, values, slopes);
  });
  Outcome all;
  for (int index = 0; index < length(each); ++index) {
    for (int place = 0; place < length(each[index]); ++place) {
      all.residuals.push_back(std::move(each[index][place]));
      all.origins.emplace_back(index, !of_memory || place > 0);
    }
  }
  return all;
}

void RunProblem::choose_plans() {
  for_each_in_parallel(length(entries_), [&](int index) {
    Entry& entry = entries_[index];
    if (entry.run.served) {
      if (!entry.served) entry.served = std::make_shared<const ServedRun>(*entry.run.served);
      return;
    }
    SearchRequest request = entry.run.request;
    Trial trial = trial_at(entry, values_);
    request.cluster = std::move(trial.cluster);
    request.target = trial.target;
    entry.program = lower(at_usual_length(entry.plan.emplace(plan_of(request).plan)),
                          {.labels_operators = false});
  });
}

std::vector<Unknown> RunProblem::unknowns_for(bool of_memory) const {
  std::vector<Unknown> unknowns = unknowns_;
  for (int index = 0; index < length(unknowns); ++index) {
    if (is_memory_knob(knobs_[index]) != of_memory) unknowns[index].prior = values_[index];
  }
  return unknowns;
}

void RunProblem::improve(bool of_memory, int rounds, const Reporter& reporter) {
  const auto residuals = [&](std::span<const double> values, bool slopes) {
    reporter.progress(of_memory ? "fitting memory" : "fitting time");
    return outcome(of_memory, values, slopes).residuals;
  };
  values_ = fit_least_squares(unknowns_for(of_memory), residuals, {kRunOutlier, rounds, values_});
}

void RunProblem::leave_sources_out(bool of_memory, const Outcome& at_best) {
  const std::vector<Unknown> unknowns = unknowns_for(of_memory);
  for (const Entry& entry : entries_) values_without_.try_emplace(entry.source, values_);
  for (auto& [source, values] : values_without_) {
    std::vector<bool> is_left_out;
    is_left_out.reserve(at_best.origins.size());
    for (const auto& [run, is_reading] : at_best.origins)
      is_left_out.push_back(entries_[run].source == source);
    const std::vector<double> best =
        best_without(is_left_out, at_best.residuals, values_, unknowns);
    for (int index = 0; index < length(values); ++index) {
      if (is_memory_knob(knobs_[index]) == of_memory) values[index] = best[index];
    }
  }
}

void RunProblem::record_errors(bool of_memory, const Outcome& before) {
  const Outcome after = outcome(of_memory, values_, true);
  leave_sources_out(of_memory, after);
  std::vector<std::vector<double>> unseen(entries_.size());
  for_each_in_parallel(length(entries_), [&](int index) {
    const Entry& entry = entries_[index];
    unseen[index] = errors_at(entry, of_memory, trial_at(entry, values_without_.at(entry.source)));
  });
  for (int index = 0, first = 0; index < length(after.origins); ++index) {
    const auto [run, is_reading] = after.origins[index];
    if (run != after.origins[first].first) first = index;
    if (!is_reading) continue;
    const Entry& entry = entries_[run];
    Error error{entry.source,
                entry.run.software.name,
                before.residuals[index].error,
                after.residuals[index].error,
                unseen[run][index - first],
                entry.served
                    ? figures_of(entry.run.observed, entry.served->plan().load)[index - first].kind
                    : job_kind(entry.plan.value())};
    if (entry.served) {
      error.doubt = added_doubt(entry.run.request.platform(), 0);
    } else if (!of_memory) {
      const Plan& plan = entry.plan.value();
      const Prediction prediction = predict(entry.program, plan.platform());
      error.doubt =
          added_doubt(plan.platform(), prediction.exposed_communication_s / prediction.step_time_s);
    }
    (of_memory ? memory_errors_ : time_errors_).push_back(std::move(error));
  }
}

int RunProblem::missed_out_of_memory() const {
  return static_cast<int>(std::ranges::count_if(entries_, [&](const Entry& entry) {
    return entry.run.observed.fitted == false && !entry.served &&
           predict(entry.program, trial_at(entry, values_).platform()).fits;
  }));
}

void RunProblem::fit(const Reporter& reporter) {
  constexpr int kRounds = 4;
  constexpr int kTimePasses = 3;
  choose_plans();
  const Outcome memory_before = outcome(true, values_, false);
  const Outcome time_before = outcome(false, values_, false);
  improve(true, kRounds, reporter);
  // Where a run leaves part of its layout open, the best layout changes with the knobs. So
  // searching and fitting take turns.
  for (int pass = 0; pass < kTimePasses; ++pass) {
    choose_plans();
    improve(false, kRounds, reporter);
    for (Entry& entry : entries_) {
      if (pass == 0) entry.sloped.clear();
    }
  }
  choose_plans();
  record_errors(true, memory_before);
  record_errors(false, time_before);
}

}  // namespace tp_plan
