#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "commands/commands.hpp"
#include "commands/common/local_cluster.hpp"
#include "commands/plan/command_line.hpp"
#include "commands/plan/json.hpp"
#include "commands/plan/load/answer.hpp"
#include "commands/plan/next_command.hpp"
#include "commands/plan/questions/questions.hpp"
#include "commands/plan/remedies.hpp"
#include "commands/plan/replanning.hpp"
#include "commands/plan/request.hpp"
#include "commands/plan/text.hpp"
#include "core/arithmetic.hpp"
#include "io/plain_text.hpp"

namespace tp_plan {
namespace {

/// Only a plan that fits is written.
Answer with_plan(const PlanOptions& options, const PlanOutcome& outcome, Json document,
                 std::string text, const std::optional<std::string>& output) {
  Answer shown = answer(std::move(document), std::move(text), !outcome.closest);
  if (outcome.closest) return shown;
  if (!outcome.other_pools.empty() && output && is_standard_output(*output))
    throw InputError(
        "-o: each pool of this cluster has a plan of its own, and standard output takes one",
        "name a file; the other pools' plans are written beside it");
  for (const Candidate& pool : outcome.other_pools) {
    shown.further_files.emplace_back(
        pool_file(output.value_or("plan.json"), length(shown.further_files) + 2),
        json_text(plan_file_json(pool.plan, options)));
  }
  return with_file(shown, plan_file_json(outcome.headline().plan, options));
}

Answer with_next(Answer shown, const std::string& command) {
  if (!command.empty()) shown.afterword = "\nNext: " + plain_line(command);
  return shown;
}

class PlanCommand final : public Command {
 public:
  OptionTable options() override {
    OptionTable table = search_entries(search_);
    table.push_back(output_option("Write the best plan"));
    std::ranges::move(question_options(questions_), std::back_inserter(table));
    return table;
  }

  [[nodiscard]] bool uses_ranks() const override { return is_local(search_.cluster); }

  [[nodiscard]] Answer execute(const Environment& environment) const override {
    const Reporter& reporter = environment.reporter;
    const PlanOptions options = with_inherited(search_);
    if (options.has_load()) return plan_for_load(options, questions_, output, environment);
    SearchRequest request = make_request(options, reporter, environment.world);
    request.wants_front = true;
    if (questions_.any()) return with_questions(options, std::move(request), reporter);
    // Someone who named no target is shown what the common frameworks could do.
    const bool is_one_of_several =
        request.target->traits.own_backend ||
        (request.cluster.device.is_amd() && !options.target && !request.workload.inference);
    std::optional<OfferSearch> others;
    if (environment.has_reader && !search_.target && is_one_of_several &&
        request.cluster.device.kind == DeviceKind::Gpu &&
        request.graph.document->contains("config"))
      others.emplace(request);
    PlanOutcome outcome = find_plan(request, reporter);
    if (outcome.closest) others.reset();
    add_remedies(options, request, outcome, reporter);
    const std::vector<TargetOffer> offers =
        others ? std::move(*others).finish(reporter) : std::vector<TargetOffer>{};
    return with_next(with_plan(options, outcome, plan_document(outcome),
                               plan_text(outcome, options, offers, questions_.operators), output),
                     next_command(options, outcome, offers, output));
  }

 private:
  [[nodiscard]] Answer with_questions(const PlanOptions& options, SearchRequest request,
                                      const Reporter& reporter) const {
    const Answers answers = answer_questions(options, std::move(request), questions_, reporter);
    const Answer shown = with_plan(options, answers.outcome, answers_document(questions_, answers),
                                   answers_text(questions_, answers, options), output);
    // These two questions change the plan's devices or its batch, so the next command must too.
    std::vector<std::string> words;
    if (questions_.fewest_devices) words = {"--fewest-devices"};
    if (questions_.sweep && !options.global_batch)
      words = flag_words({.global_batch = answers.outcome.headline().plan.workload.global_batch});
    return with_next(shown, next_command(options, answers.outcome, {}, output, words));
  }

  PlanOptions search_;
  Questions questions_;
};

}  // namespace

CommandInfo plan_command() {
  return command_info<PlanCommand>(
      "plan", "Search for the fastest layout that fits",
      {"llama-3-8b --cluster h100:8",
       "llama-3-70b --cluster h100:64 --target megatron --seq-len 8192 -o plan.json",
       "llama-3-8b --cluster rtx-4090:4 --target torchtitan --lora-rank 16 -o plan.json",
       "qwen2.5-72b --cluster h100:8 --task serve --max-first-token 1s --max-token-time 30ms",
       "plan.json --tp 4 --why"});
}

}  // namespace tp_plan
