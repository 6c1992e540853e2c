#include "commands/run/training_loop.hpp"

#include <fmt/format.h>

#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "commands/common/metrics.hpp"
#include "commands/run/metrics_log.hpp"
#include "commands/run/stop_requests.hpp"

namespace tp_plan {
namespace {

class TrainingLoop {
 public:
  TrainingLoop(TimedRun& run, const TrainingJob& job, const RunOptions& options,
               const RunSite& site)
      : run_(run),
        trainer_(dynamic_cast<Trainer&>(run.runner())),
        job_(job),
        options_(options),
        site_(site),
        first_step_(trainer_.progress().steps + 1) {
    site.world.together("to open the metrics", [&] {
      if (options.metrics && site.world.index() == 0)
        log_.emplace(*options.metrics, first_step_ - 1);
    });
    if (job.saver != nullptr) stop_requests_.emplace(site.world);
  }

  Measurements run() && {
    site_.reporter.progress(fmt::format("step {} of {}", first_step_, job_.last_step));
    for (int step = first_step_; step <= job_.last_step; ++step) {
      to_its_end([&] { take_step(step); });
      if (job_.saver != nullptr && is_due(step, options_.save_every)) save(step);
      if (job_.held_out != nullptr && is_due(step, options_.eval_every)) evaluate(step);
      if (step < job_.last_step) stop_if_asked(step);
    }
    end_if_log_failed(job_.last_step);
    if (options_.dump && site_.world.index() == 0) write_safetensors(*options_.dump, dump_);
    Measurements measurements = run_.measurements();
    measurements.dropout = options_.recipe.dropout;
    measurements.evaluations = std::move(evaluations_);
    return measurements;
  }

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool is_due(int step, std::optional<int> every) const {
    return step == job_.last_step || (every && step % *every == 0);
  }

  void take_step(int step) {
    const StepStatistics& statistics =
        run_.step(options_.dump && step == job_.last_step ? &dump_ : nullptr);
    // The pace includes saving and evaluating, but not the first step, which warms up.
    if (step == first_step_) settled_ = Clock::now();
    const double pace_s =
        step == first_step_
            ? statistics.time_s
            : std::chrono::duration<double>(Clock::now() - settled_).count() / (step - first_step_);
    const double left_s = pace_s * (job_.last_step - step);
    site_.reporter.progress(fmt::format(
        "step {} of {}: loss {:.4f} in {}{}{}", step, job_.last_step, statistics.loss,
        format_seconds(statistics.time_s), statistics.is_skipped ? ", skipped for an overflow" : "",
        left_s > 0 ? ", " + format_seconds(left_s) + " left" : ""));
    if (log_) add_to_log(*log_, metrics_of(step, statistics, left_s));
  }

  /// A run that saves does so before it ends for want of its log.
  void add_to_log(MetricsLog& log, const Json& row) {
    try {
      log.add(row);
    } catch (const RunError& error) {
      if (!stop_requests_) throw;
      log_failure_ = error.what();
    }
  }

  /// A run that saves hears a caller's interrupt only where its state is whole.
  void to_its_end(const std::function<void()>& work) const {
    if (stop_requests_) {
      uninterrupted(work);
    } else {
      work();
    }
  }

  void save(int step) {
    if (std::exchange(saved_step_, step) == step) return;
    site_.reporter.progress(fmt::format("saving step {}", step));
    to_its_end([&] { job_.saver->save(); });
  }

  void stop_if_asked(int step) {
    if (!stop_requests_ || !stop_requests_->is_asked(!log_failure_.empty())) return;
    save(step);
    end_if_log_failed(step);
    stop_requests_->stop(way_on(step));
  }

  void end_if_log_failed(int step) const {
    if (!log_failure_.empty()) throw RunError(log_failure_ + "\n  " + way_on(step));
  }

  [[nodiscard]] std::string way_on(int step) const {
    return fmt::format("step {} is saved; go on with --resume {}", step,
                       options_.save.value_or(""));
  }

  void evaluate(int step) {
    site_.reporter.progress(fmt::format("evaluating step {}", step));
    const std::int64_t samples =
        std::min(job_.held_out->size(), std::int64_t{options_.eval_batches.value_or(INT32_MAX)} *
                                            run_.plan().workload.global_batch);
    HeldOutLoss result;
    for (std::int64_t first = 0; first < samples; first += run_.plan().workload.global_batch) {
      stop_if_asked(step);
      to_its_end([&] { result += trainer_.evaluate(*job_.held_out, first); });
    }
    if (!std::isfinite(result.mean()))
      throw RunError(
          fmt::format("after step {} the held-out loss is {}\n  lower --lr, or check the weights",
                      step, result.mean()));
    evaluations_.push_back({step, result.mean(), result.labels});
    site_.reporter.progress(fmt::format("step {}: held-out loss {:.4f}", step, result.mean()));
    if (log_)
      add_to_log(*log_,
                 {{"step", step}, {"eval_loss", result.mean()}, {"eval_labels", result.labels}});
  }

  [[nodiscard]] Json metrics_of(int step, const StepStatistics& statistics, double left_s) const {
    const Plan& plan = run_.plan();
    Json row = {{"step", step},
                {"loss", statistics.loss},
                {"gradient_norm", statistics.gradient_norm},
                {"learning_rate", statistics.learning_rate},
                {"labels", statistics.labels}};
    if (job_.data != nullptr)
      row["epoch"] =
          static_cast<double>(trainer_.progress().samples) / static_cast<double>(job_.data->size());
    if (options_.recipe.balancing_loss > 0) row["balancing_loss"] = statistics.balancing_loss;
    if (plan.workload.dtype == DType::Fp16)
      row.update({{"loss_scale", statistics.loss_scale}, {"skipped", statistics.is_skipped}});
    row.update({{"time_s", statistics.time_s},
                {plan.graph.uses_dim(kSeqDim) ? "tokens_per_s" : "samples_per_s",
                 throughput(plan, statistics.time_s)},
                {"left_s", left_s}});
    return row;
  }

  TimedRun& run_;
  Trainer& trainer_;
  const TrainingJob& job_;
  const RunOptions& options_;
  const RunSite& site_;
  int first_step_;
  int saved_step_ = 0;
  std::optional<MetricsLog> log_;
  std::string log_failure_;
  std::optional<StopRequests> stop_requests_;  // only if there is a folder to save in
  Clock::time_point settled_;
  HostTensors dump_;
  std::vector<Evaluation> evaluations_;
};

}  // namespace

Measurements run_training_loop(TimedRun& run, const TrainingJob& job, const RunOptions& options,
                               const RunSite& site) {
  return TrainingLoop(run, job, options, site).run();
}

}  // namespace tp_plan
