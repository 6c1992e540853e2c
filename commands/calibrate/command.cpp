#include <nlohmann/json.hpp>

#include "commands/calibrate/json.hpp"
#include "commands/calibrate/text.hpp"
#include "commands/commands.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "cost/frameworks/targets.hpp"
#include "cost/hardware/cluster_file.hpp"

namespace tp_plan {
namespace {

class CalibrateCommand final : public Command {
 public:
  OptionTable options() override {
    OptionEntry out_of_memory("--out-of-memory", takes::nothing(out_of_memory_),
                              "CLUSTER is a plan file, which ran out of memory");
    out_of_memory.excludes = "--step-time";
    OptionValue only = takes::one_of(only_, target_names());
    only.placeholder = "TARGET";
    return {
        required({"CLUSTER", takes::input(cluster_), kClusterHelp}),
        {"FILE", takes::inputs(files_),
         "Stats, nccl-tests logs, a topology matrix or tables of timings; with none, this "
         "machine is benchmarked"},
        {"--step-time", takes::duration(step_time_s_),
         "CLUSTER is a plan file, whose step, or whole generation, took this long"},
        out_of_memory,
        {"--only", only, "CLUSTER is `presets`, and of the targets only this one is fitted again"},
        required(output_option("Write the calibrated cluster")),
        timeout_option()};
  }

  [[nodiscard]] bool uses_ranks() const override {
    return (files_.empty() && !is_of_one_plan()) || is_local(cluster_);
  }

  /// A cluster file may be calibrated in place, since the new file keeps all that the old one said.
  [[nodiscard]] bool may_overwrite(const Input& input) const override {
    return &input == &cluster_ && !is_of_one_plan();
  }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const Reporter& reporter = environment.reporter;
    if (is_keyword(cluster_.name(), "presets")) {
      const PresetCalibration all = calibrate_presets(files_, only_, reporter);
      return with_file(answer(calibration_document(all), calibration_text(all)), *all.fit);
    }
    if (only_) throw InputError("--only is for `calibrate presets`", "leave it out");
    if (is_of_one_plan() && !files_.empty())
      throw InputError("--step-time and --out-of-memory are of one plan, and take no further file",
                       "calibrate on the files first, and then plan on that cluster");
    const Calibration calibration =
        is_of_one_plan()
            ? calibrate_to_plan(cluster_, {.fitted = !out_of_memory_, .time_s = step_time_s_},
                                reporter)
            : calibrate(find_cluster(cluster_, environment.world, reporter), files_, reporter,
                        environment.world);
    return with_file(answer(calibration_document(calibration), calibration_text(calibration)),
                     cluster_json(calibration.after));
  }

 private:
  /// Whether CLUSTER is a plan file, and a flag says how that plan ran.
  [[nodiscard]] bool is_of_one_plan() const { return step_time_s_ || out_of_memory_; }

  Input cluster_;
  std::vector<Input> files_;
  std::optional<std::string> only_;
  std::optional<double> step_time_s_;
  bool out_of_memory_ = false;
};

}  // namespace

CommandInfo calibrate_command() {
  return command_info<CalibrateCommand>(
      "calibrate", "Fit a cluster to measurements",
      {"cpu:2 stats.json -o cluster.json", "h100:64 all_reduce.log runs.jsonl -o cluster.json",
       "plan.json --step-time 19.4s -o cluster.json"});
}

}  // namespace tp_plan
