#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "commands/common/execution_context.hpp"
#include "commands/common/option_values.hpp"
#include "commands/common/plans.hpp"
#include "commands/common/table.hpp"
#include "commands/run/running.hpp"
#include "planner/plan_file.hpp"
#include "planner/serving/serving_file.hpp"

namespace tp_plan {
namespace {

std::string scope_of_run(const ServingPlan& plan) {
  return fmt::format(
      "run measures one static batch of {} on one {}, with tp-plan's own backend. It cannot "
      "measure continuous batching, queues{} or the plan's rate. For those, start the launch and "
      "the benchmark that `export` writes, and give the benchmark's JSON to `compare`",
      counted(plan.decode.server.workload.global_batch, "sequence"),
      plan.prefill ? "server of the decoding pool" : "server",
      plan.prefill ? ", the prefill pool" : "");
}

/// Those that are no part of the recipe.
OptionTable training_options(RunOptions& run) {
  const auto steps = [](std::optional<int>& count) {
    return takes::whole_number(count, 1, kMostRunSteps);
  };
  OptionTable table = in_section(
      "Training", {{"--loss-scale", takes::real_number(run.loss_scale, 1, 1e18),
                    "Where the loss scale of fp16 starts (about the labels of a batch)"},
                   {"--eval-data", takes::input(run.eval_data, "FILE"),
                    "Held-out data, whose loss is taken after the last step"},
                   {"--eval-every", steps(run.eval_every), "And every so many steps"},
                   {"--eval-batches", steps(run.eval_batches), "Take only its first batches"},
                   {"--metrics", takes::output(run.metrics),
                    "Write a line of JSON for each step, as the run goes"}});
  std::ranges::move(
      in_section(
          "Checkpoints",
          {{"--save", takes::text(run.save, "DIR"),
            "Save a folder for transformers or PEFT, at the end and on Ctrl-C, SIGTERM or SIGUSR1"},
           {"--save-every", steps(run.save_every), "And every so many steps"},
           {"--overwrite", takes::nothing(run.overwrites),
            "Replace another run's checkpoint in that folder"},
           {"--resume", takes::input(run.resume, "DIR"),
            "Go on from a saved folder, under any plan of its model"},
           {"--restart-data", takes::nothing(run.restarts_data),
            "Go on with other data, from its start"}}),
      std::back_inserter(table));
  return table;
}

OptionTable generation_options(RunOptions& run) {
  return in_section("Generation", {{"--temperature", takes::real_number(run.temperature, 0, 1e3),
                                    "Sample at this temperature; 0 takes the best token (0)"},
                                   {"--top-k", takes::whole_number(run.top_k, 1, kMostSampledIds),
                                    "Sample from so many best tokens"},
                                   {"--top-p", takes::real_number(run.top_p, 1e-6, 1),
                                    "Sample from the best tokens that make up this probability"},
                                   {"--stop-token", takes::names(run.stop_tokens),
                                    "End a sequence at these ids, or at eos"}});
}

/// Refuses the flags of the other task.
void check_task(const Plan& plan, RunOptions run, const Reporter& reporter) {
  const bool generates = plan.workload.inference.has_value();
  std::set<std::string> idle = generates ? run.recipe.given : std::set<std::string>();
  idle.erase("--seed");
  if (generates && run.inputs) idle.insert("--inputs");
  if (idle.erase("--lr") + idle.erase("--clip-grad-norm") + idle.erase("--dropout") > 0 &&
      (run.recipe.dropout || run.recipe.optimizer.max_gradient_norm ||
       run.recipe.optimizer.learning_rate != OptimizerSettings{}.learning_rate))
    reporter.note("--lr, --clip-grad-norm and --dropout have nothing to act on in inference");
  for (const OptionEntry& entry : generates ? training_options(run) : generation_options(run)) {
    if (!entry.value.write().empty()) idle.insert(entry.name);
  }
  if (idle.empty()) return;
  throw InputError(
      fmt::format(
          "{}: is for {}", *idle.begin(),
          generates ? "training, but this plan generates" : "generation, but this plan trains"),
      generates ? "plan without --task to train; to generate, give a whole saved model as --weights"
                : "plan with --task infer");
}

class RunCommand final : public Command {
 public:
  OptionTable options() override {
    OptionTable table = {
        plan_argument(plan_),
        backend_option(run_.backend),
        compute_dtype_option(run_.dtype),
        {"--weights", takes::input(run_.weights, "DIR"),
         "A Hugging Face folder of safetensors; else seeded weights"},
        {"--tokens", takes::input(run_.tokens, "FILE"),
         "A JSON array of token-id arrays: the prompts, or one batch to repeat"},
        {"--inputs", takes::input(run_.inputs, "FILE"),
         "Safetensors with one batch to repeat, of each of a graph's inputs"},
        {"--steps", takes::whole_number(run_.steps, 1, kMostRunSteps),
         "Training steps of this call (5, or an epoch of --data), or whole generations (2)"},
        {"--profile", takes::on_or_off(run_.profiles),
         "Time each kernel on a GPU, for compare and calibrate (on without --data)"},
        {"--dump", takes::output(run_.dump),
         "Write the last step's loss, logits and gradients, or its tokens, as safetensors"},
        output_option("Write the measurements"),
        timeout_option()};
    for (const OptionTable& part :
         {recipe_options(run_.recipe), training_options(run_), generation_options(run_)})
      table.insert(table.end(), part.begin(), part.end());
    return table;
  }

  void make_folders() const override {
    if (!run_.save) return;
    std::error_code error;
    std::filesystem::create_directories(*run_.save, error);
    if (error)
      throw InputError(
          fmt::format("--save {}: cannot be made a folder: {}", *run_.save, error.message()),
          "name a folder that you may write to");
    check_writable(*run_.save + "/config.json");
  }

  [[nodiscard]] bool uses_ranks() const override { return true; }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const JsonNode file = plan_.json();
    const Plan plan = for_native(read_plan(file), environment.reporter);
    if (is_serving_plan(file)) environment.reporter.note(scope_of_run(read_serving_plan(file)));
    check_task(plan, run_, environment.reporter);
    const RunSite site{environment.reporter, environment.world,
                       choose_context(run_.backend, plan.cluster.device, environment.world)};
    check_launch(plan, site.world, run_.resume ? "resumes" : "");
    const Measurements measurements =
        plan.workload.inference ? generate(plan, run_, site) : train(plan, run_, site);
    const Json document = measurements_json(measurements);
    return with_file(answer(document, run_text(plan, measurements, environment.world.count()) +
                                          (run_.save ? fmt::format("Saved {}\n", *run_.save) : "")),
                     document);
  }

 private:
  Input plan_;
  RunOptions run_;
};

}  // namespace

CommandInfo run_command() {
  return command_info<RunCommand>("run", "Train or generate with a plan, and measure every step",
                                  {"plan.json --steps 10 -o stats.json",
                                   "plan.json --weights gpt2/ --data train.jsonl --save tuned/",
                                   "other-plan.json --resume tuned/ --save tuned/ --steps 100"});
}

}  // namespace tp_plan
