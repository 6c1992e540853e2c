#include "commands/run/job_length.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/datasets/dataset.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

int checked_step(double step) {
  if (step > kMostRunSteps)
    throw InputError("the job would take over a billion steps",
                     "ask for fewer --steps or --epochs");
  return static_cast<int>(step);
}

int end_of_epochs(double epochs, int global_batch, const RunSettings& settings) {
  const double samples =
      std::max(1.0, std::round(epochs * static_cast<double>(settings.data->size())));
  const double left = std::max(0.0, samples - static_cast<double>(settings.start.samples));
  return checked_step(settings.start.steps + std::ceil(left / global_batch));
}

}  // namespace

int settle_job_length(RunOptions& options, int global_batch, RunSettings& settings) {
  constexpr int kBenchmarkSteps = 5;
  Recipe& recipe = options.recipe;
  const int done = settings.start.steps;
  const bool decays = recipe.schedule().decay != Decay::Constant;
  // New data begins a new job, unless the old one has steps or a decay to finish.
  if (options.restarts_data && !decays && recipe.total_steps <= done) recipe.total_steps.reset();
  if (!settings.data) recipe.epochs.reset();
  if (settings.data && !options.steps && !recipe.total_steps)
    recipe.epochs = recipe.epochs.value_or(1);

  int last = checked_step(static_cast<double>(done) + options.steps.value_or(kBenchmarkSteps));
  int total = last;
  if (recipe.epochs) total = end_of_epochs(*recipe.epochs, global_batch, settings);
  if (!options.steps)
    last = recipe.given.contains("--epochs") ? total : recipe.total_steps.value_or(total);
  total = recipe.total_steps.value_or(total);
  if (last <= done)
    throw InputError(fmt::format("--resume: the job has ended, with step {}", done),
                     "add --steps, or more --total-steps or --epochs, to train on");
  if (last > total && decays && recipe.least_rate == 0)
    throw InputError(
        fmt::format("{}: the learning rate falls to 0 at step {}, before step {}",
                    options.steps ? "--steps" : "--epochs", total, last),
        fmt::format("take fewer steps, or stretch the decay with --total-steps {}", last));
  if (!decays) total = std::max(total, last);

  settings.schedule = recipe.schedule();
  settings.schedule.total_steps = total;
  if (recipe.total_steps || !recipe.epochs) {
    recipe.total_steps = total;
    recipe.epochs.reset();
  }
  return last;
}

}  // namespace tp_plan
