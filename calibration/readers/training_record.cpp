#include "calibration/readers/training_record.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "calibration/readers/evidence.hpp"
#include "calibration/readers/log_fields.hpp"
#include "core/error.hpp"

namespace tp_plan {
namespace {

const TrainingReader kOutOfMemoryReader{
    .format = "out-of-memory",
    .recognises =
        [](const EvidenceFile& file) {
          return !file.is_json() && std::ranges::any_of(file.lines(), is_pytorch_out_of_memory);
        },
    .read =
        [](const EvidenceFile& file) { return TrainingRecord{file.path(), "a trainer's log"}; }};

/// To add a format, define its TrainingReader in a file of this folder and list it here.
/// Megatron-DeepSpeed prints DeepSpeed's lines too, so Megatron's reader comes before DeepSpeed's.
const TrainingReader* training_reader_of(const EvidenceFile& file) {
  for (const TrainingReader* reader :
       {&kProfilerTraceReader, &kTrainerStateReader, &kMegatronLogReader, &kTorchtitanLogReader,
        &kDeepSpeedLogReader, &kOutOfMemoryReader}) {
    if (reader->recognises(file)) return reader;
  }
  return nullptr;
}

}  // namespace

void TrainingRecord::state_number(JobFact fact, std::optional<double> number) {
  if (number) state(fact, JobValue::exactly(*number));
}

void TrainingRecord::conclude(const StepReports& reports, const std::string& remedy) {
  if (reports.ends_out_of_memory()) {
    memory.reset();  // What it had reached by then was not enough.
    return;
  }
  if (reports.empty())
    throw InputError(fmt::format("{}: is {}, but reports no step", path, title), remedy);
  steps = reports.steady();
  if (!steps->caveat.empty()) caveats.push_back(steps->caveat);
}

std::optional<TrainingRecord> read_training_record(const EvidenceFile& file) {
  const TrainingReader* const reader = training_reader_of(file);
  if (reader == nullptr) return std::nullopt;
  TrainingRecord record = reader->read(file);
  record.format = reader->format;
  return record;
}

const Reader kTrainingRecordReader{
    .format = "training",
    .recognises = [](const EvidenceFile& file) { return training_reader_of(file) != nullptr; },
    .read = [](const EvidenceFile& file,
               Evidence& evidence) { evidence.training = read_training_record(file); },
    .share = FileShare::Part};

}  // namespace tp_plan
