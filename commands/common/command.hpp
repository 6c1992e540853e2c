#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/launch/world.hpp"
#include "commands/common/answer.hpp"
#include "commands/common/input.hpp"
#include "commands/common/option.hpp"
#include "core/reporter.hpp"
#include "planner/plan.hpp"
#include "tp_plan/export.hpp"

namespace tp_plan {

constexpr const char* kModelHelp =
    "A preset, a Hugging Face id, a config.json or its folder, or a graph file";
constexpr const char* kClusterHelp =
    "GPU:COUNT (h100:8, h100:8+a100:8), cpu:RANKS, local, or a cluster file";

/// What a command gets from whoever runs it.
struct Environment {
  const Reporter& reporter;
  ProcessWorld& world;
  /// Whether a person will read the text. Only then is it worth a search that the JSON does not
  /// need.
  bool has_reader = false;
};

/// One use of a command. Its variables are filled in through `options`, and then it is executed.
class TP_PLAN_API Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command();

  virtual OptionTable options() = 0;
  /// Does the work, and prints nothing. The caller writes the answer's file to `output`.
  [[nodiscard]] virtual Answer execute(const Environment& environment) const = 0;

  /// Whether it starts ranks or looks for them. Under mpirun it must then join the other processes.
  [[nodiscard]] virtual bool uses_ranks() const { return false; }
  /// Makes any folder of its own that its output files may lie in.
  virtual void make_folders() const {}
  /// Whether an output may replace this input.
  [[nodiscard]] virtual bool may_overwrite(const Input& /*input*/) const { return false; }

  std::optional<std::string> output;
  double timeout_s = kDefaultTimeout;

 protected:
  OptionEntry output_option(std::string help);
  /// For a command that prints its file unless -o is given. `-o -` then changes nothing.
  OptionEntry output_instead_of_printing();
  OptionEntry timeout_option();
};

struct CommandInfo {
  std::string name;
  std::string summary;
  std::vector<std::string> examples;  // Each is what follows the command's name.
  std::unique_ptr<Command> (*create)();
};

template <class Derived>
CommandInfo command_info(std::string name, std::string summary, std::vector<std::string> examples) {
  return {std::move(name), std::move(summary), std::move(examples),
          []() -> std::unique_ptr<Command> { return std::make_unique<Derived>(); }};
}

// Options that several commands have.

OptionEntry plan_argument(Input& plan, std::string help = "A plan file");
OptionEntry stats_argument(std::optional<Input>& stats);
OptionEntry other_cluster_option(Input& cluster);
OptionEntry backend_option(std::optional<std::string>& backend);
OptionEntry compute_dtype_option(std::optional<DType>& dtype);

/// The plan on the cluster of `other_cluster_option`, or unchanged if none was given.
Plan on_other_cluster(Plan plan, const Input& cluster, const Environment& environment);

}  // namespace tp_plan
