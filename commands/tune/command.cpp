#include <nlohmann/json.hpp>
#include <utility>

#include "commands/commands.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/common/option_values.hpp"
#include "commands/plan/json.hpp"
#include "commands/plan/remedies.hpp"
#include "commands/plan/replanning.hpp"
#include "commands/plan/request.hpp"
#include "commands/plan/text.hpp"
#include "commands/tune/tuning.hpp"

namespace tp_plan {
namespace {

constexpr int kTunedCandidates = 3;

class TuneCommand final : public Command {
 public:
  OptionTable options() override {
    OptionTable table = search_entries(search_);
    table.insert(
        table.end(),
        {{"--rounds", takes::count(tuning_.rounds), "At most this many rounds (3)"},
         {"--steps", takes::count(tuning_.steps), "Steps that each plan runs in a round (5)"},
         output_option("Write the fastest plan, with the calibrated cluster"),
         timeout_option()});
    return table;
  }

  [[nodiscard]] bool uses_ranks() const override { return true; }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const Reporter& reporter = environment.reporter;
    ProcessWorld& world = environment.world;
    const PlanOptions options = with_inherited(search_);
    if (options.has_load())
      throw InputError(
          "--task serve: tune runs its plans, and tp-plan's own backend does not batch "
          "continuously",
          "use --task infer for one batch, or benchmark the plan's `export` and `calibrate` on "
          "that");
    SearchRequest request = make_request(options, reporter, world);
    check_uniform(request.cluster, "tune");
    if (!request.target->traits.own_backend && !request.cluster.device.is_amd())
      throw InputError("--target: tune runs its plans, which only native can",
                       "use `plan --target`, and `calibrate` with runs that you measured there");
    const ExecutionContext context = choose_context(std::nullopt, request.cluster.device, world);
    check_process_count(request.cluster.devices, world);
    warn_of_other_gpu(request.cluster.device, context, reporter);
    request.candidates = kTunedCandidates;
    request.may_idle = false;  // All plans take turns on the same ranks.
    PlanOutcome first = find_plan(request, reporter);
    if (first.closest) {
      add_remedies(options, request, first, reporter);
      return answer(plan_document(first), plan_text(first, options), false);
    }
    // Measured times can be compared only at the same batch size, so the best plan's is kept.
    if (std::exchange(request.goal.searches_batch, false)) {
      request.workload.global_batch = first.headline().plan.workload.global_batch;
      first = find_plan(request, reporter);
    }
    const Tuning tuning =
        tune(std::move(request), std::move(first.search.ranked), tuning_, context, reporter);
    Answer shown = answer(tuning_document(tuning), tuning_text(tuning), tuning.keeps_limits);
    return tuning.keeps_limits ? with_file(shown, plan_file_json(tuning.best.plan, options))
                               : shown;
  }

 private:
  PlanOptions search_;
  TuneOptions tuning_;
};

}  // namespace

CommandInfo tune_command() {
  return command_info<TuneCommand>("tune", "Plan, run the best few, calibrate, and plan again",
                                   {"gpt2-tiny --cluster local -o plan.json"});
}

}  // namespace tp_plan
