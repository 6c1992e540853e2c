#include <algorithm>
#include <utility>

#include "calibration/readers/log_fields.hpp"
#include "calibration/readers/text_lines.hpp"
#include "calibration/readers/training_record.hpp"
#include "core/numerals.hpp"

// The output of a script that trains with DeepSpeed's engine. Its reports give the samples that all
// GPUs train on in a second.

namespace tp_plan {
namespace {

/// The parameters that a name such as "facebook/opt-1.3b" promises.
std::optional<double> size_in_model_name(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  const std::string name = lower_case(path.substr(path.find_last_of('/') + 1));
  for (const std::string& word : split(replace_all(name, "_", "-"), '-')) {
    if (!word.ends_with('b') && !word.ends_with('m')) continue;
    if (const auto count = parse_number(word.substr(0, word.size() - 1)); count > 0 && count < 1e4)
      return *count * (word.ends_with('b') ? 1e9 : 1e6);
  }
  return std::nullopt;
}

class DeepSpeedLogParser {
 public:
  explicit DeepSpeedLogParser(const std::string& path)
      : log_{.path = path,
             .title = "a DeepSpeed log",
             .targets = {"deepspeed", "transformers"},
             .unit = PaceUnit::Sample},
        reports_(path) {}

  void read(std::string_view line) {
    if (mentions(line, "CurrSamplesPerSec=")) {
      read_timer(line);
    } else if (mentions(line, "iter time (s):")) {
      add_report(line, step_after(line, "steps:"), pace_after(line, "samples/sec:"));
    } else {
      read_event(line);
      read_setup(line);
    }
  }

  TrainingRecord finish() {
    log_.state_number(JobFact::Zero, zero_);
    log_.conclude(reports_,
                  R"(set "steps_per_print": 10 and "log_level": "info" in its config; under )"
                  "transformers' Trainer, give trainer_state.json instead");
    return std::move(log_);
  }

 private:
  void add_report(std::string_view line, std::optional<std::int64_t> step,
                  std::optional<double> rate) {
    if (!step || !rate) return;
    const std::optional<TimeStamp> stamp = time_stamp_in(line);
    reports_.add({*step, 1 / *rate, stamp ? std::optional(stamp->seconds) : std::nullopt});
  }

  void read_timer(std::string_view line) {
    // Without the last field's unit, the line was cut off.
    if (!mentions(text_after(line, "MaxMemAllocated="), "GB")) return;
    add_report(line, step_after(line, "global_step="), pace_after(line, "CurrSamplesPerSec="));
    constexpr double kPrintedAsGB = 1 << 30;
    if (const auto peak = pace_after(line, "MaxMemAllocated="))
      log_.memory = {std::max(log_.memory ? log_.memory->bytes : 0, *peak * kPrintedAsGB)};
  }

  void read_event(std::string_view line) {
    if (is_out_of_memory(line)) reports_.run_out_of_memory();
    if (mentions(line, "DeepSpeed info: version") || mentions(line, "Running training"))
      reports_.start();
    if (mentions(line, "OVERFLOW!")) reports_.disturb(Omission::Overflow);
    if (mentions(line, "Evaluating") || mentions(line, "Running Evaluation"))
      reports_.disturb(Omission::Evaluation);
    if (mentions(line, "Saving model checkpoint") || mentions(line, "is about to be saved"))
      reports_.disturb(Omission::Checkpoint);
    if (mentions(line, "DeepSpeed Flops Profiler -")) reports_.disturb(Omission::Profiled);
  }

  /// The launcher prints the script's command, and the engine its config.
  void read_setup(std::string_view line) {
    for (const auto& [fact, label] :
         {std::pair{JobFact::Gpus, "dist_world_size"},
          std::pair{JobFact::GlobalBatch, "train_batch_size"},
          std::pair{JobFact::MicroBatch, "train_micro_batch_size_per_gpu"},
          std::pair{JobFact::MicroBatch, "--per_device_train_batch_size"},
          std::pair{JobFact::MicroBatches, "--gradient_accumulation_steps"},
          std::pair{JobFact::SeqLen, "--max_seq_len"},
          std::pair{JobFact::SeqLen, "--max_seq_length"}})
      log_.state_number(fact, number_after(line, label));
    // A frozen reference model has an engine of its own, at a lower stage.
    for (const char* label : {"--zero_stage", "zero_optimization_stage"})
      zero_ = std::max(zero_, number_after(line, label));
    if (mentions(line, "ZeRO stage ") && mentions(line, "Creating"))
      zero_ = std::max(zero_, number_after(line, "ZeRO stage"));
    const auto words = words_in(text_after(line, "--model_name_or_path"));
    if (const auto size = words.empty() ? std::nullopt : size_in_model_name(words[0])) {
      constexpr double kRounding = 1.35;  // Gemma 7B has 8.5 billion.
      log_.state(JobFact::NamedSize, JobValue::about(*size, *size / kRounding, *size * kRounding));
    }
  }

  TrainingRecord log_;
  StepReports reports_;
  std::optional<double> zero_;
};

}  // namespace

const TrainingReader kDeepSpeedLogReader{.format = "deepspeed",
                                         .recognises =
                                             [](const EvidenceFile& file) {
                                               const std::string& text = file.text();
                                               return !file.is_json() &&
                                                      (mentions(text, "SamplesPerSec=") ||
                                                       mentions(text, "iter time (s):") ||
                                                       mentions(text, "DeepSpeed info: version"));
                                             },
                                         .read =
                                             [](const EvidenceFile& file) {
                                               DeepSpeedLogParser parser(file.path());
                                               for (const std::string& line : file.lines())
                                                 parser.read(line);
                                               return parser.finish();
                                             }};

}  // namespace tp_plan
