#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "calibration/readers/logged_job.hpp"
#include "calibration/readers/reader.hpp"
#include "calibration/readers/step_reports.hpp"

// What a training job of another framework has left behind: its log, its state or a trace.

namespace tp_plan {

/// What a trainer gives the time of. Only a plan tells how many of these a step has.
enum class PaceUnit : std::uint8_t { Step, TokenOnGpu, Sample };

struct LoggedMemory {
  double bytes = 0;
  bool is_reserved = false;  // by the caching allocator; otherwise the bytes of live tensors
  /// It was read after the first step, whose activations were freed before the optimizer's state
  /// was made. Later steps hold both.
  bool is_lower_bound = false;
  std::vector<std::int64_t> ranks{};  // that have reported, if the log names them
};

/// The GPU's work in a step of a trace.
struct TracedWork {
  std::map<std::string, double> seconds{};  // by the names of a prediction's breakdown
  bool is_whole_step = true;
  bool is_convolutional = false;
  bool exchanges_experts = false;  // with DeepEP's or HybridEP's kernels
};

struct TrainingRecord {
  std::string path;
  std::string title;  // such as "a Megatron log"
  std::string_view format{};
  /// The targets whose launches write such a file, the likeliest first. Empty if any may.
  std::vector<std::string> targets{};
  JobFacts job{};
  std::map<std::string, std::string> settings{};  // as a target spells them
  std::string gpu{};                              // as its driver calls it
  double gpu_bytes = 0;
  int gpus_per_node = 0;

  PaceUnit unit = PaceUnit::Step;
  std::optional<SteadySteps> steps{};  // none if it ran out of memory
  std::optional<LoggedMemory> memory{};
  std::optional<TracedWork> work{};
  std::vector<std::string> caveats{};

  std::map<std::string, std::string> arguments{};  // Megatron's, as it prints them
  std::optional<int> year{};

  [[nodiscard]] bool ran_out_of_memory() const { return !steps; }
  void state(JobFact fact, JobValue value) { state_fact(path, fact, std::move(value), job); }
  /// Does nothing without a number.
  void state_number(JobFact fact, std::optional<double> number);
  /// Takes the outcome from a log's reports. `remedy` says how to make the trainer print them.
  void conclude(const StepReports& reports, const std::string& remedy);
};

struct TrainingReader {
  std::string_view format;  // Its name in JSON answers.
  /// Should also accept a damaged file of the format, so that `read` can say what is wrong with it.
  bool (*recognises)(const EvidenceFile& file);
  TrainingRecord (*read)(const EvidenceFile& file);
};

extern const TrainingReader kProfilerTraceReader;
extern const TrainingReader kTrainerStateReader;
extern const TrainingReader kMegatronLogReader;
extern const TrainingReader kTorchtitanLogReader;
extern const TrainingReader kDeepSpeedLogReader;

/// Reads the file with the reader that recognises it. Of any other trainer on PyTorch it reads only
/// that it ran out of memory. Returns nothing for any other file.
std::optional<TrainingRecord> read_training_record(const EvidenceFile& file);

/// Leaves a file's record in its evidence.
extern const Reader kTrainingRecordReader;

}  // namespace tp_plan
