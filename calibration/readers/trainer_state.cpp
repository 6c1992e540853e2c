#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <vector>

#include "calibration/readers/log_fields.hpp"
#include "calibration/readers/training_record.hpp"
#include "io/json.hpp"

// The trainer_state.json of transformers' Trainer. Its history always ends with the time of the
// whole training. If the Trainer counts tokens, each entry also has the time so far.

namespace tp_plan {
namespace {

constexpr std::int64_t kMostTrainerSteps = 1'000'000'000'000;
constexpr double kLongestTraining = 1e10;

std::int64_t step_of_entry(const JsonNode& entry) {
  return entry["step"].integer(0, kMostTrainerSteps);
}

/// Each set of evaluation data has a key of its own, such as eval_wiki_runtime.
double evaluation_seconds(const JsonNode& entry) {
  double seconds = 0;
  for (const auto& [key, value] : entry.members()) {
    if (key.starts_with("eval_") && key.ends_with("_runtime"))
      seconds += value.number(0, kLongestTraining);
  }
  return seconds;
}

bool is_training_summary(const JsonNode& entry) {
  return entry.has("train_runtime") && !entry.has("loss");
}

/// Reports the steps between the entries that have the time so far.
StepReports timed_entries(const JsonNode& state, const std::vector<JsonNode>& history) {
  StepReports reports(state.source());
  reports.start();
  const std::int64_t save_steps =
      state.has("save_steps") ? static_cast<std::int64_t>(state["save_steps"].number(0, 1e15)) : 0;
  std::int64_t last_step = 0;
  double last_s = 0;
  for (const JsonNode& entry : history) {
    if (evaluation_seconds(entry) > 0) {
      reports.disturb(Omission::Evaluation);
      continue;
    }
    if (!entry.has("train_runtime") || !entry.has("loss")) continue;
    const std::int64_t step = step_of_entry(entry);
    const double seconds = entry["train_runtime"].number(1e-6, kLongestTraining);
    if (step <= last_step) continue;
    // The clock starts again when a job resumes.
    if (seconds <= last_s) {
      reports.start();
      last_s = 0;
    }
    if (save_steps > 0 &&
        (step - 1) / save_steps * save_steps >= std::max<std::int64_t>(last_step, 1))
      reports.disturb(Omission::Checkpoint);
    reports.add({step, (seconds - last_s) / static_cast<double>(step - last_step)});
    last_step = step;
    last_s = seconds;
  }
  return reports;
}

/// After resuming, earlier releases spread the new steps' losses over all steps, which shows that
/// the time is not that of all steps either.
void check_not_resumed(const JsonNode& summary, const std::vector<JsonNode>& history) {
  const auto number_in = [](const JsonNode& entry, const char* key) {
    const auto value = entry.find(key);
    return value && value->value().is_number() ? value->value().get<double>() : 0;
  };
  double total = 0;
  std::int64_t last_step = 0;
  for (const JsonNode& entry : history) {
    if (!entry.has("loss")) continue;
    const std::int64_t step = step_of_entry(entry);
    total += number_in(entry, "loss") * static_cast<double>(step - last_step);
    last_step = step;
  }
  constexpr double kLeastShare = 0.9;
  const double stated =
      number_in(summary, "train_loss") * static_cast<double>(step_of_entry(summary));
  if (stated > 0 && stated < kLeastShare * total)
    summary["train_runtime"].fail(
        "covers only the steps since the job resumed, as train_loss shows, and they are not "
        "counted",
        "train with include_num_input_tokens_seen, which times each entry, or give --step-time");
}

void read_whole_training(const JsonNode& summary, const std::vector<JsonNode>& history,
                         TrainingRecord& record) {
  check_not_resumed(summary, history);
  double evaluating_s = 0;
  int evaluations = 0;
  for (const JsonNode& entry : history) {
    // An evaluation after the summary was not timed with it.
    if (&entry.value() == &summary.value()) break;
    const double seconds = evaluation_seconds(entry);
    evaluating_s += seconds;
    evaluations += seconds > 0 ? 1 : 0;
  }
  const JsonNode runtime = summary["train_runtime"];
  const double training_s = runtime.number(1e-6, kLongestTraining) - evaluating_s;
  if (training_s <= 0)
    runtime.fail("is less than the evaluations took, so the job must have resumed",
                 "train with include_num_input_tokens_seen, or give --step-time");
  const std::int64_t steps = summary["step"].integer(1, kMostTrainerSteps);
  record.steps = {.unit_s = training_s / static_cast<double>(steps), .counted = steps};
  record.caveats.push_back(fmt::format(
      "It has only the time of the whole training{}. Warm-up and checkpoints cannot be left out, "
      "and the job must not have resumed.",
      evaluations == 0 ? ""
                       : fmt::format(", of which {:.1f} s for {} evaluation{} are left out",
                                     evaluating_s, evaluations, evaluations == 1 ? "" : "s")));
}

/// The rates are those of all the steps that were intended, and an epoch's last batch may be short.
void state_trainer_batch(const JsonNode& state, const JsonNode& summary, TrainingRecord& record) {
  if (!summary.has("train_samples_per_second") || !state.has("max_steps")) return;
  const double rate = summary["train_samples_per_second"].number(0, 1e12);
  const double seconds = summary["train_runtime"].number(1e-6, kLongestTraining);
  const double steps = state["max_steps"].number(0, kMostTrainerSteps);
  const double epochs =
      state.has("num_train_epochs") ? state["num_train_epochs"].number(0, 1e19) : 1;
  if (rate == 0 || steps < 1) return;
  constexpr double kLastDigit = 0.001;
  constexpr double kMostUneven = 0.3;
  const double doubt =
      1 + (kLastDigit / rate) + std::min(kMostUneven, std::max(epochs, 1.0) / steps);
  const double batch = rate * seconds / steps;
  record.state(JobFact::GlobalBatch, JobValue::about(batch, batch / doubt, batch * doubt));
}

void state_trainer_tokens(const JsonNode& state, TrainingRecord& record) {
  if (!state.has("num_input_tokens_seen") || !state.has("global_step")) return;
  const double seen = state["num_input_tokens_seen"].number(0, 1e18);
  const double steps = state["global_step"].number(0, kMostTrainerSteps);
  if (seen == 0 || steps < 1) return;
  constexpr double kUnfilled = 1.25;  // Packing leaves gaps.
  const double tokens = seen / steps;
  record.state(JobFact::StepTokens, JobValue::about(tokens, tokens, tokens * kUnfilled));
}

TrainingRecord read_trainer_state(const EvidenceFile& file) {
  const JsonNode state = JsonNode::parse(file.text(), file.path());
  TrainingRecord record{.path = file.path(),
                        .title = "the state of transformers' Trainer",
                        .targets = {"transformers", "deepspeed", "fsdp"}};
  const std::vector<JsonNode> history = state["log_history"].items();
  if (const auto batch = state.find("train_batch_size"))
    record.state_number(JobFact::MicroBatch, batch->number(1, 1e9));
  state_trainer_tokens(state, record);
  const auto latest_first = std::views::reverse(history);
  const auto summary = std::ranges::find_if(latest_first, is_training_summary);
  if (summary != latest_first.end()) state_trainer_batch(state, *summary, record);
  const auto is_timed = [](const JsonNode& entry) {
    return entry.has("train_runtime") && entry.has("loss");
  };
  if (std::ranges::count_if(history, is_timed) > 1) {
    record.conclude(timed_entries(state, history), "let it run for longer");
  } else if (summary != latest_first.end()) {
    read_whole_training(*summary, history, record);
  } else {
    state["log_history"].fail(
        "has no train_runtime, so it says nothing of how long a training step took. A checkpoint's "
        "state times only its evaluations",
        "give the trainer_state.json that trainer.save_state() writes after the training, or train "
        "with include_num_input_tokens_seen, which times each entry");
  }
  return record;
}

}  // namespace

const TrainingReader kTrainerStateReader{.format = "trainer_state",
                                         .recognises =
                                             [](const EvidenceFile& file) {
                                               return file.is_json() &&
                                                      mentions(file.text(), R"("log_history")");
                                             },
                                         .read = read_trainer_state};

}  // namespace tp_plan
