#include <nlohmann/json.hpp>

#include "calibration/benchmark_run.hpp"
#include "commands/commands.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "commands/common/plans.hpp"
#include "commands/compare/benchmark_comparison.hpp"
#include "commands/compare/comparison.hpp"
#include "commands/compare/launch_comparison.hpp"
#include "commands/compare/run_comparison.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

Measurements read_stats(const EvidenceFile& file) {
  if (!file.is_json())
    throw InputError(
        file.path() + (trimmed(file.text()).empty() ? ": is empty"
                                                    : ": is no kind of file that compare reads"),
        "give the stats of `tp-plan run -o`, a Megatron, torchtitan or DeepSpeed log "
        "with its steps, a trainer_state.json or a PyTorch profiler trace; or give "
        "the time with --step-time");
  return read_measurements(JsonNode::parse(file.text(), file.path()));
}

class CompareCommand final : public Command {
 public:
  OptionTable options() override {
    OptionEntry out_of_memory("--out-of-memory", takes::nothing(out_of_memory_),
                              "In place of FILE: the plan ran out of memory");
    out_of_memory.excludes = "--step-time";
    return {plan_argument(plan_or_runs_,
                          "A plan file; or alone, a file of measured runs or a Megatron log"),
            {"FILE", takes::input(measured_),
             "What `run -o` wrote for that plan; or its Megatron, torchtitan or DeepSpeed log, "
             "trainer_state.json, PyTorch profiler trace or serving benchmark's JSON"},
            {"--step-time", takes::duration(step_time_s_),
             "In place of FILE: the plan's step, or whole generation, took this long"},
            out_of_memory,
            other_cluster_option(cluster_)};
  }

  [[nodiscard]] bool uses_ranks() const override { return is_local(cluster_); }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const bool is_typed = step_time_s_ || out_of_memory_;
    if (is_typed && measured_)
      throw InputError("--step-time and --out-of-memory take the place of " + measured_->name(),
                       "give either the flag or the file");
    if (!is_typed && !measured_) return of_measured_runs(environment);
    if (const JsonNode file = plan_or_runs_.json(); is_serving_plan(file))
      return of_benchmark(read_serving_plan(file), environment);
    const Plan stated = load_plan(plan_or_runs_);
    if (!measured_)
      return compare_launch({on_other_cluster(stated, cluster_, environment),
                             {.fitted = !out_of_memory_, .time_s = step_time_s_}},
                            std::nullopt);
    const EvidenceFile file(measured_->name(), measured_->unpacked_text());
    if (is_serving_benchmark(file))
      throw InputError(file.path() + ": is a serving benchmark, but the plan has no load",
                       "compare it with a plan of --task serve");
    if (std::optional<TrainingRecord> record = read_training_record(file)) {
      const LaunchedRun run =
          launched_run(on_other_cluster(stated, cluster_, environment), *record);
      return compare_launch(run, record);
    }
    const Measurements stats = read_stats(file);
    const Plan plan =
        on_other_cluster(for_native(stated, environment.reporter), cluster_, environment);
    const Comparison comparison = compare(plan, stats, file.path());
    return answer(comparison_document(comparison), comparison_text(plan, comparison));
  }

 private:
  [[nodiscard]] Answer of_benchmark(ServingPlan plan, const Environment& environment) const {
    if (!measured_)
      throw InputError(
          plan_or_runs_.name() + ": is a plan under a load, which a serving benchmark measures",
          "give that benchmark's JSON; `tp-plan export` writes its command");
    if (!cluster_.empty())
      plan = moved_to(std::move(plan),
                      find_cluster(cluster_, environment.world, environment.reporter));
    return compare_benchmarks(plan, {measured_->name(), measured_->unpacked_text()});
  }

  [[nodiscard]] Answer of_measured_runs(const Environment& environment) const {
    std::optional<Cluster> own;
    if (!cluster_.empty()) {
      own = find_cluster(cluster_, environment.world, environment.reporter);
      check_uniform(*own, "compare");
    }
    const RunComparison comparison = compare_runs(plan_or_runs_, own, environment.reporter);
    return answer(runs_document(comparison), runs_text(comparison), comparison.all.runs > 0);
  }

  Input plan_or_runs_;
  std::optional<Input> measured_;
  std::optional<double> step_time_s_;
  bool out_of_memory_ = false;
  Input cluster_;
};

}  // namespace

CommandInfo compare_command() {
  return command_info<CompareCommand>(
      "compare", "Show predicted against measured",
      {"plan.json stats.json", "plan.json train.log", "plan.json --step-time 19.4s",
       "serve.json benchmark.json", "megatron.log --cluster h100:64", "runs.jsonl"});
}

}  // namespace tp_plan
