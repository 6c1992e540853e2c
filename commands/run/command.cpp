#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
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

class RunCommand final : public Command {
 public:
  OptionTable options() override {
    return {plan_argument(plan_),
            backend_option(run_.backend),
            compute_dtype_option(run_.dtype),
            {"--weights", takes::input(run_.weights, "DIR"),
             "A Hugging Face folder of safetensors; else seeded weights"},
            {"--tokens", takes::input(run_.tokens, "FILE"),
             "A JSON array of token-id arrays; else seeded tokens"},
            {"--steps", takes::count(run_.steps), "Training steps (5), or whole generations (2)"},
            {"--lr", takes::real_number(run_.optimizer.learning_rate, 0, 1e30),
             "AdamW's learning rate (0.001)"},
            {"--clip-grad-norm", takes::real_number(run_.optimizer.max_gradient_norm, 1e-30, 1e30),
             "Clip the gradients to this norm"},
            {"--seed", takes::seed(run_.seed), "For weights, tokens and dropout (0)"},
            {"--dropout", takes::nothing(run_.dropout), "Apply the model's dropout"},
            {"--dump", takes::output(run_.dump),
             "Write the last step's loss, logits and gradients, or its tokens, as safetensors"},
            output_option("Write the measurements"),
            timeout_option()};
  }

  [[nodiscard]] bool uses_ranks() const override { return true; }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const JsonNode file = plan_.json();
    const Plan plan = for_native(read_plan(file), environment.reporter);
    if (is_serving_plan(file)) environment.reporter.note(scope_of_run(read_serving_plan(file)));
    const Measurements measurements = run_plan(plan, run_, environment.reporter, environment.world);
    const Json document = measurements_json(measurements);
    return with_file(answer(document, run_text(plan, measurements, environment.world.count())),
                     document);
  }

 private:
  Input plan_;
  RunOptions run_;
};

}  // namespace

CommandInfo run_command() {
  return command_info<RunCommand>(
      "run", "Train or generate with a plan, and measure every step",
      {"plan.json --steps 10 -o stats.json", "plan.json --weights gpt2/ --tokens ids.json"});
}

}  // namespace tp_plan
