#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "calibration/benchmark_run.hpp"
#include "commands/commands.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "commands/common/plans.hpp"
#include "commands/simulate/batches.hpp"
#include "commands/simulate/served_simulation.hpp"
#include "commands/simulate/simulation.hpp"
#include "commands/simulate/stragglers.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/measured_plans.hpp"
#include "planner/search/search.hpp"
#include "planner/serving/serving_file.hpp"
#include "program/text.hpp"
#include "simulator/trace.hpp"

namespace tp_plan {
namespace {

constexpr int kMostReplayedRanks = 1024;

class SimulateCommand final : public Command {
 public:
  OptionTable options() override {
    return {plan_argument(plan_),
            other_cluster_option(cluster_),
            {"--trace", takes::output(trace_), "Write a trace for ui.perfetto.dev"},
            {"--program", takes::output(program_),
             "Write each stage's buffers and instructions as text"},
            {"--batches", takes::output(batches_),
             "Write the requests and iterations of a plan under a load, as JSON"},
            {"--all-ranks", takes::nothing(all_ranks_), "Replay every rank, not one of each kind"},
            {"--slow-device", takes::assignments(stragglers_.devices, "RANK=FACTOR"),
             "A rank's kernels take FACTOR times as long"},
            {"--slow-link", takes::assignments(stragglers_.links, "LINK:RANK=FACTOR"),
             "A rank's link has 1/FACTOR of its bandwidth"}};
  }

  [[nodiscard]] bool uses_ranks() const override { return is_local(cluster_); }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    if (const JsonNode file = plan_.json(); is_serving_plan(file))
      return of_serving_plan(read_serving_plan(file), environment);
    if (batches_)
      throw InputError("--batches: only a plan under a load has batches to show",
                       "plan with --task serve, or use --trace");
    const Plan plan = on_other_cluster(load_plan(plan_), cluster_, environment);
    if (all_ranks_ && plan.cluster.devices > kMostReplayedRanks) {
      throw InputError(fmt::format("--all-ranks: replays at most {} ranks, and the plan has {}",
                                   kMostReplayedRanks, plan.cluster.devices),
                       "leave it out; ranks that do the same work are replayed once");
    }
    Slowdown slowdown{read_stragglers(stragglers_, plan.cluster)};
    const Stragglers& stragglers = slowdown.stragglers;
    const Program program = lower(plan);
    Simulation simulation = simulate(program, plan.platform(), all_ranks_, stragglers);
    if (stragglers.empty() && !simulation.finding) time_usual_step(plan, simulation.prediction);
    simulation.prediction.headroom = plan.headroom;
    if (stragglers.empty() && !simulation.finding) apply_measurements(plan, simulation.prediction);
    if (!stragglers.empty())
      slowdown.nominal_step_s =
          simulate(program, plan.platform(), all_ranks_).prediction.step_time_s;
    std::string text = simulation_text(plan, simulation, slowdown);
    if (trace_ && !simulation.finding && environment.world.index() == 0) {
      write_atomically(*trace_, perfetto_trace(program, plan.platform(), all_ranks_, stragglers));
      text +=
          fmt::format("\nWrote {}; open it at https://ui.perfetto.dev\n", written_name(*trace_));
    }
    if (program_ && environment.world.index() == 0) {
      write_atomically(*program_, to_text(program));
      text += fmt::format("\nWrote {}\n", written_name(*program_));
    }
    return answer(simulation_document(plan, simulation, slowdown), text,
                  !simulation.finding && simulation.prediction.fits);
  }

 private:
  [[nodiscard]] Answer of_serving_plan(ServingPlan plan, const Environment& environment) const {
    if (trace_ || program_ || all_ranks_ || !stragglers_.devices.empty() ||
        !stragglers_.links.empty())
      throw InputError(
          plan_.name() + ": is a plan under a load, whose ranks are not replayed one by one",
          "--batches writes its iterations; the other flags need a plan of --task infer");
    if (!cluster_.empty())
      plan = moved_to(std::move(plan),
                      find_cluster(cluster_, environment.world, environment.reporter));
    Answer shown = simulate_served(plan);
    if (!batches_ || environment.world.index() > 0) return shown;
    write_atomically(*batches_, batches_json(plan).dump());
    shown.text += fmt::format("\nWrote {}\n", written_name(*batches_));
    return shown;
  }

  Input plan_;
  Input cluster_;
  std::optional<std::string> trace_;
  std::optional<std::string> program_;
  std::optional<std::string> batches_;
  bool all_ranks_ = false;
  StragglerOptions stragglers_;
};

}  // namespace

CommandInfo simulate_command() {
  return command_info<SimulateCommand>(
      "simulate", "Check a plan, and predict its time and memory",
      {"plan.json --trace trace.json", "plan.json --slow-device 3=1.5"});
}

}  // namespace tp_plan
