#include <fmt/format.h>

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "commands/common/option_values.hpp"
#include "commands/common/plans.hpp"
#include "commands/common/table.hpp"
#include "commands/export/remedy.hpp"
#include "cost/frameworks/targets.hpp"
#include "exports/export_plan.hpp"
#include "io/plain_text.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

using std::string_literals::operator""s;

/// Says what the target cannot express, and gives commands that have been tried and avoid it.
Answer show_obstacle(const Plan& plan, const Input& file, const std::string& target,
                     const Obstacle& obstacle, const Reporter& reporter) {
  const ExportRemedy remedy = find_export_remedy(plan, file, target, reporter);
  Json document = {{"target", target}, {"obstacle", obstacle.what()}, {"remedy", nullptr}};
  std::string text = fmt::format("{} cannot express this plan: {}", target, obstacle.what());
  if (remedy.obstacle) {
    const std::string left = remedy.obstacle->what();
    text += fmt::format(
        "\n  No other plan of this job can be exported either{}. `tp-plan run` executes it.",
        left == obstacle.what() ? "" : ": " + left);
  } else {
    std::filesystem::path next = remedy.options.model.name();
    next.replace_filename(fmt::format("{}-{}.json", next.stem().string(), remedy.target));
    std::vector<std::string> words = remedy.command_line();
    words.insert(words.end(), {"-o", next.string()});
    const std::string command = shell_line(words);
    document["remedy"] = command;
    text += fmt::format(
        "\n  {}\n    {}\n    {}",
        remedy.target == target
            ? "This searches the layout anew, for the best plan that it can:"
            : fmt::format(
                  "No plan of this job suits it{}, but {} can run one:",
                  remedy.passed_over == obstacle.what() ? "" : " (" + remedy.passed_over + ")",
                  remedy.target),
        command, shell_line({"tp-plan", "export", next.string(), "--to", remedy.target}));
  }
  Answer shown = answer(std::move(document), "", false);
  shown.refusal = std::move(text);
  return shown;
}

/// The remedy is the same job for the first engine that can take it: the one that was asked for,
/// the plan's own, or another.
Answer show_serving_obstacle(const Plan& server, const Input& file, const std::string& target,
                             const Obstacle& obstacle) {
  Json document = {{"target", target}, {"obstacle", obstacle.what()}, {"remedy", nullptr}};
  std::string text = fmt::format("{} cannot express this plan: {}", target, obstacle.what());
  for (const std::string& engine : {target, server.target->name, "vllm"s, "sglang"s, "trtllm"s}) {
    if (!is_planning_target(engine) ||
        workload_obstacle(server.graph, server.workload, server.cluster,
                          fitted_target({.name = engine}, server.cluster), true))
      continue;
    const std::filesystem::path own = file.is_in_memory() ? "plan.json" : file.name();
    std::filesystem::path next = own;
    next.replace_filename(fmt::format("{}-{}.json", own.stem().string(), engine));
    const std::string command =
        shell_line({"tp-plan", "plan", own.string(), "--target", engine, "-o", next.string()});
    document["remedy"] = command;
    text += fmt::format("\n  This searches anew, for {}:\n    {}\n    {}", engine, command,
                        shell_line({"tp-plan", "export", next.string()}));
    break;
  }
  Answer shown = answer(std::move(document), "", false);
  shown.refusal = std::move(text);
  return shown;
}

std::string own_target(const Plan& plan, const std::string& file) {
  const std::vector<std::string> known = export_target_names();
  if (!plan.target->traits.own_backend && std::ranges::count(known, plan.target->name) > 0)
    return plan.target->name;
  throw InputError(fmt::format("--to: is needed, as {} is a plan for {}", file, plan.target->title),
                   "use one of: " + join(known));
}

/// Commands that write the files which did not go to standard output.
std::string further_files_text(const Launch& launch) {
  std::string commands;
  for (const auto& [name, text] : launch.further_files)
    commands +=
        fmt::format("It needs this file too:\ncat > {} <<'END'\n{}END\n", shell_word(name), text);
  return commands;
}

/// The command that holds the prediction against the launch. Empty if `compare` reads nothing of
/// it.
std::string compare_line(const Launch& launch, const Plan& plan, const Input& file) {
  if (launch.record_file.empty() || plan.cluster.device.kind != DeviceKind::Gpu) return "";
  return shell_line(
      {"tp-plan", "compare", file.is_in_memory() ? "plan.json" : file.name(), launch.record_file});
}

Answer show_launch(const Launch& launch, const std::string& target, const std::string& compare,
                   bool is_saved) {
  Json document = {{"target", target},
                   {"command", launch.command},
                   {"steps", launch.steps},
                   {"installs", launch.installs},
                   {"slurm", launch.slurm.empty() ? Json() : Json(launch.slurm)},
                   {"compare", compare.empty() ? Json() : Json(compare)}};
  document.update(*launch.settings);
  document["text"] = launch.file;
  for (const auto& [name, text] : launch.further_files) document["further_files"][name] = text;
  Answer shown = answer(std::move(document), is_saved ? "" : launch.file);
  shown.file = launch.file;
  if (is_saved) shown.further_files = launch.further_files;
  shown.text_is_file = !is_saved;
  // A script or a recipe that is printed already says how to launch it.
  const std::string closing =
      compare.empty()
          ? ""
          : fmt::format(
                "{}\n  {}",
                fitted(fmt::format("To check the prediction, {}, and run", launch.record_source)),
                compare);
  if (!is_saved && launch.steps.empty() && launch.slurm.empty()) {
    shown.afterword = closing;
    return shown;
  }
  for (const std::string& step : launch.steps) {
    const std::size_t end = std::min(step.find('\n'), step.size());
    shown.afterword += fmt::format("{}{}\n", fitted(step.substr(0, end)), step.substr(end));
  }
  if (!is_saved) shown.afterword += further_files_text(launch);
  shown.afterword +=
      fmt::format("{}\n  {}", is_saved ? "Launch it with" : "Save it with -o, and launch it with",
                  launch.command);
  if (!launch.slurm.empty())
    shown.afterword += fmt::format(
        "\nor on all nodes at once, under Slurm, with\nsbatch <<'END'\n{}END", launch.slurm);
  if (!closing.empty()) shown.afterword += "\n" + closing;
  return shown;
}

class ExportCommand final : public Command {
 public:
  OptionTable options() override {
    return {
        plan_argument(plan_),
        {"--to", takes::one_of(target_, export_target_names()), "By default the plan's own target"},
        output_instead_of_printing()};
  }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const JsonNode document = plan_.json();
    if (is_serving_plan(document)) return deploy(read_serving_plan(document), environment.reporter);
    const Plan plan = read_plan(document);
    const std::string target = target_ ? *target_ : own_target(plan, plan_.name());
    try {
      const Launch launch = export_plan(plan, target, output, environment.reporter);
      return show_launch(launch, target, compare_line(launch, plan, plan_), output.has_value());
    } catch (const Obstacle& obstacle) {
      return show_obstacle(plan, plan_, target, obstacle, environment.reporter);
    }
  }

 private:
  [[nodiscard]] Answer deploy(const ServingPlan& plan, const Reporter& reporter) const {
    const Plan& server = plan.decode.server;
    const std::string target = target_ ? *target_ : own_target(server, plan_.name());
    try {
      const Launch launch = export_plan(plan, target, output, reporter);
      return show_launch(launch, target, compare_line(launch, server, plan_), output.has_value());
    } catch (const Obstacle& obstacle) {
      return show_serving_obstacle(server, plan_, target, obstacle);
    }
  }

  Input plan_;
  std::optional<std::string> target_;
};

}  // namespace

CommandInfo export_command() {
  return command_info<ExportCommand>(
      "export", "Turn a plan into a launch for other software",
      {"plan.json -o launch.sh", "plan.json --to torchtitan -o recipe.py"});
}

}  // namespace tp_plan
