#include "commands/plan/load/answer.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands/common/local_cluster.hpp"
#include "commands/plan/command_line.hpp"
#include "commands/plan/load/json.hpp"
#include "commands/plan/load/remedies.hpp"
#include "commands/plan/load/text.hpp"
#include "commands/plan/load_options.hpp"
#include "commands/plan/questions/sweep_counts.hpp"
#include "io/plain_text.hpp"
#include "planner/search/scopes.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

void check_load_questions(const Questions& questions, const Cluster& cluster) {
  if (questions.token_budget || questions.memory_front || questions.why)
    throw InputError("--token-budget, --memory-front and --why ask about training",
                     "leave them out; serving answers --fewest-devices, --sweep and --price");
  if (questions.operators)
    throw InputError("--operators: an engine splits each operator in one way, whatever its load",
                     "list them with --task infer");
  if (questions.fewest_devices && questions.sweep)
    throw InputError("--fewest-devices and --sweep both choose the device count",
                     "ask one at a time");
  if (questions.sweep && !cluster.groups.empty())
    throw InputError("--sweep: a deployment has one kind of GPU, and this cluster has several",
                     "sweep each kind by itself");
}

std::string next_for_load(const PlanOptions& options, const LoadOutcome& outcome,
                          const std::optional<std::string>& output) {
  if (!outcome.is_yes()) return outcome.remedies.empty() ? "" : outcome.remedies[0].command;
  if (output && is_standard_output(*output)) return "";
  const bool is_native = outcome.headline().plan.decode.server.target->traits.own_backend;
  const char* const command = is_native ? "verify" : "export";
  if (output) return shell_line({"tp-plan", command, *output});
  if (options.model.name() == "-" || options.cluster.name() == "-" ||
      options.load.trace.name() == "-")
    return "";
  std::vector<std::string> words = plan_command_line(options);
  if (outcome.asks_fewest) words.emplace_back("--fewest-devices");
  const char* const file = options.model.name() == "serve.json" ? "new-serve.json" : "serve.json";
  return fmt::format("{0} -o {1} && tp-plan {2} {1}", shell_line(words), file, command);
}

}  // namespace

Cluster offered_cluster(const PlanOptions& options, const Environment& environment) {
  const Cluster cluster = find_cluster(options.cluster, environment.world, environment.reporter);
  return options.offered_devices > 0 ? on_same_hosts(cluster, options.offered_devices) : cluster;
}

Answer plan_for_load(PlanOptions options, const Questions& questions,
                     const std::optional<std::string>& output, const Environment& environment) {
  const Reporter& reporter = environment.reporter;
  const Cluster cluster = offered_cluster(options, environment);
  check_load_questions(questions, cluster);
  std::vector<int> counts;
  if (questions.sweep) counts = read_sweep(*questions.sweep, cluster.name, largest_size(cluster));
  // Several searches may follow, and the file is read once for all.
  if (options.load.has_trace()) options.load.known_trace = load_of(options).trace;

  LoadOutcome outcome = find_deployment(
      options, cluster, {.wants_front = counts.empty(), .wants_fewest = questions.fewest_devices},
      reporter);
  outcome.price = questions.price;
  outcome.sweep = sweep_deployments(options, cluster, counts, reporter);
  if (!outcome.is_yes()) outcome.remedies = load_remedies(options, cluster, outcome, reporter);

  Answer shown = answer(load_document(outcome), load_text(outcome, options), outcome.is_yes());
  if (outcome.is_yes() && (output || !environment.has_reader)) {
    Json file = serving_plan_json(outcome.headline().plan);
    file["goal"] = {{"searches_rate", outcome.seeks_rate}};
    shown = with_file(shown, file);
  }
  if (const std::string next = next_for_load(options, outcome, output); !next.empty())
    shown.afterword = "\nNext: " + plain_line(next);
  return shown;
}

}  // namespace tp_plan
