#include <filesystem>
#include <nlohmann/json.hpp>
#include <system_error>

#include "commands/calibrate/json.hpp"
#include "commands/calibrate/text.hpp"
#include "commands/commands.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "cost/hardware/cluster_file.hpp"

namespace tp_plan {
namespace {

/// A pipe can be read only once, so it is taken for a cluster without a look.
bool is_plan_file(const Input& input) {
  std::error_code ignored;
  if (!input.is_in_memory() && !std::filesystem::is_regular_file(input.name(), ignored))
    return false;
  const JsonNode document = input.json();
  if (document.has("total_input_tokens"))
    throw InputError(input.name() + ": is a serving benchmark, which does not say what served it",
                     "put the plan of --task serve first: tp-plan calibrate PLAN FILE -o CLUSTER");
  return document.has("layout") && document.has("cluster");
}

class CalibrateCommand final : public Command {
 public:
  OptionTable options() override {
    OptionEntry out_of_memory("--out-of-memory", takes::nothing(out_of_memory_),
                              "CLUSTER is a plan file, which ran out of memory");
    out_of_memory.excludes = "--step-time";
    return {
        required({"CLUSTER", takes::input(cluster_), kClusterHelp}),
        {"FILE", takes::inputs(files_),
         "Stats, nccl-tests logs, a topology matrix, tables of timings, measured runs or Megatron "
         "logs; with none, this machine is benchmarked. If CLUSTER is a plan file, also its "
         "trainer's log, trainer_state.json, PyTorch profiler trace or serving benchmark's JSON"},
        {"--step-time", takes::duration(step_time_s_),
         "CLUSTER is a plan file, whose step, or whole generation, took this long"},
        out_of_memory,
        required(output_option("Write the calibrated cluster")),
        timeout_option()};
  }

  [[nodiscard]] bool uses_ranks() const override {
    return (files_.empty() && !is_of_one_plan()) || is_local(cluster_);
  }

  /// A cluster file may be calibrated in place, since the new file keeps all that the old one said.
  [[nodiscard]] bool may_overwrite(const Input& input) const override {
    return &input == &cluster_ && !is_of_one_plan() && !is_plan_file(cluster_);
  }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const Reporter& reporter = environment.reporter;
    if (is_keyword(cluster_.name(), "presets")) {
      const PresetCalibration all = calibrate_presets(files_, reporter);
      return with_file(answer(calibration_document(all), calibration_text(all)), *all.fit);
    }
    if (is_of_one_plan() && !files_.empty())
      throw InputError("--step-time and --out-of-memory are of one plan, and take no further file",
                       "calibrate on the files first, and then plan on that cluster");
    const Calibration calibration = of_one_cluster(environment);
    return with_file(answer(calibration_document(calibration), calibration_text(calibration)),
                     cluster_json(calibration.after));
  }

 private:
  [[nodiscard]] Calibration of_one_cluster(const Environment& environment) const {
    const Reporter& reporter = environment.reporter;
    if (is_of_one_plan())
      return calibrate_to_plan(cluster_, {.fitted = !out_of_memory_, .time_s = step_time_s_},
                               reporter);
    if (is_plan_file(cluster_) && !files_.empty())
      return calibrate_with_plan(cluster_, files_, reporter);
    return calibrate(find_cluster(cluster_, environment.world, reporter), files_, reporter,
                     environment.world);
  }

  /// Whether CLUSTER is a plan file, and a flag says how that plan ran.
  [[nodiscard]] bool is_of_one_plan() const { return step_time_s_ || out_of_memory_; }

  Input cluster_;
  std::vector<Input> files_;
  std::optional<double> step_time_s_;
  bool out_of_memory_ = false;
};

}  // namespace

CommandInfo calibrate_command() {
  return command_info<CalibrateCommand>(
      "calibrate", "Fit a cluster to measurements",
      {"cpu:2 stats.json -o cluster.json", "h100:64 all_reduce.log runs.jsonl -o cluster.json",
       "plan.json train.log -o cluster.json", "plan.json --step-time 19.4s -o cluster.json"});
}

}  // namespace tp_plan
