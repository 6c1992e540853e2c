#include "commands/plan/questions/questions.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "commands/common/option_values.hpp"
#include "commands/plan/questions/memory_front.hpp"
#include "commands/plan/questions/sweep_counts.hpp"
#include "commands/plan/remedies.hpp"
#include "commands/plan/request.hpp"
#include "commands/plan/target_settings.hpp"
#include "planner/search/scopes.hpp"

namespace tp_plan {
namespace {

/// One global batch for a whole sweep. It is at least the default of the largest count, and a
/// multiple of every count unless that would make it over four times as large.
int batch_for_sweep(const SearchRequest& request, std::vector<int> counts) {
  constexpr int kMostGrowth = 4;
  const int devices = request.cluster.devices;
  const std::int64_t batch = usual_batch(resized(request.cluster, std::max(devices, counts.back())),
                                         request.workload.seq_len, request.pins);
  counts.push_back(devices);
  const std::int64_t unit = request.pins.micro_batch.value_or(1);
  std::int64_t common = 1;
  for (const int count : std::views::reverse(counts)) {
    if (std::lcm(common, count) * unit <= kMostGrowth * batch) common = std::lcm(common, count);
  }
  common *= unit;
  // Doubling gives the batch many divisors, and so many micro-batch sizes to choose from.
  while (common < batch) common *= 2;
  return static_cast<int>(std::min<std::int64_t>(common, kMaxGlobalBatch));
}

/// The request without the pins on its layout, among which is the choice of a program.
SearchRequest free_request(PlanOptions options, const SearchRequest& request) {
  options = without_pins(std::move(options));
  options.seq_len = request.workload.seq_len;
  options.global_batch = request.workload.global_batch;
  options.host_memory.reset();  // The cluster has it already.
  return make_request(options, request.cluster);
}

void check_questions(const Questions& questions, const PlanOptions& options,
                     const SearchRequest& request) {
  if (request.workload.inference &&
      (questions.sweep || questions.token_budget || questions.memory_front || questions.why))
    throw InputError("--sweep, --token-budget, --memory-front and --why ask about training",
                     "leave them out; inference shows its own front, and answers --fewest-devices");
  if (questions.price && !questions.token_budget)
    throw InputError("--price: has no run to price", "add --token-budget, such as 15T");
  if (questions.fewest_devices && questions.sweep)
    throw InputError("--fewest-devices and --sweep both choose the device count",
                     "ask one at a time");
  if (questions.why && !request.pins.any() &&
      std::ranges::none_of(options.settings, names_program)) {
    throw InputError("--why: there is no layout of yours to hold against the best",
                     "pin one, as in --why --tp 8 --pp 2");
  }
}

}  // namespace

OptionTable question_options(Questions& questions) {
  OptionTable table = {
      {"--fewest-devices", takes::nothing(questions.fewest_devices),
       "Plan on the fewest of these devices that fit, and serve the load"},
      {"--sweep", takes::text(questions.sweep, "COUNTS"),
       "Also plan on these device counts: 8,24,64 or, doubling, 8..512"},
      {"--token-budget", takes::text(questions.token_budget, "TOKENS"),
       "Show the days that so many tokens take, such as 15T"},
      {"--price", takes::real_number(questions.price, 0, 1e9),
       "Of one device for an hour; shows what the token budget, or a million tokens, cost"},
      {"--memory-front", takes::nothing(questions.memory_front),
       "Show what it costs in step time to use less memory"},
      {"--why", takes::nothing(questions.why),
       "Show why the pinned layout loses to the best, term by term"},
      {"--operators", takes::nothing(questions.operators),
       "List each operator's sharding, also where no pin could change it"}};
  return in_section("Questions", std::move(table));
}

Answers answer_questions(PlanOptions options, SearchRequest request, const Questions& questions,
                         const Reporter& reporter) {
  const bool batch_is_default = !options.global_batch && !request.workload.inference;
  check_questions(questions, options, request);
  Answers answers;
  if (questions.token_budget)
    answers.budget = Budget{read_token_count(*questions.token_budget), questions.price};
  std::vector<int> counts;
  if (questions.sweep) {
    counts = read_sweep(*questions.sweep, request.cluster.name, largest_size(request.cluster));
    if (batch_is_default)
      options.global_batch = request.workload.global_batch = batch_for_sweep(request, counts);
  }
  if (questions.fewest_devices) {
    answers.fewest = fewest_devices(request, batch_is_default, reporter);
    if (answers.fewest->request) request = *answers.fewest->request;
  }
  answers.outcome = find_plan(request, reporter,
                              answers.fewest ? std::move(answers.fewest->search) : std::nullopt);
  add_remedies(options, request, answers.outcome, reporter);
  const Candidate& headline = answers.outcome.headline();
  answers.sweep = sweep_devices(request, counts, reporter);
  if (questions.memory_front && !answers.outcome.closest)
    answers.front = memory_front(request, headline, reporter);
  if (questions.why) {
    reporter.progress("planning without the pins");
    if (std::optional<Candidate> best = fastest_fit(free_request(options, request)))
      answers.difference = difference_between(headline.prediction, *std::move(best));
  }
  return answers;
}

}  // namespace tp_plan
