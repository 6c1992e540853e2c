#include "calibration/readers/evidence.hpp"

#include <algorithm>
#include <array>

#include "calibration/readers/run_stats.hpp"
#include "calibration/readers/timing_table.hpp"
#include "core/error.hpp"
#include "core/names.hpp"

namespace tp_plan {
namespace {

/// To add a format, define its Reader in a file of this folder and list it here. Readers are asked
/// in this order, so a specific one must come before a general one.
constexpr std::array kReaders = {
    &kTrainingRecordReader, &kServingBenchmarkReader, &kMeasuredRunsReader,
    &kRunStatsReader,  // Takes all JSON that no reader above has taken.
    &kTimingTableReader,    &kTopologyReader,         &kNcclLogReader,
};

[[noreturn]] void refuse_unknown_format(const EvidenceFile& file) {
  const auto is_blank = [](const std::string& line) { return trimmed(line).empty(); };
  throw InputError(
      file.path() + (std::ranges::all_of(file.lines(), is_blank)
                         ? ": is empty"
                         : ": is no kind of file that calibrate reads"),
      "give the output of nccl-tests or of `nvidia-smi topo -m`, the stats of `tp-plan run -o`, a "
      "Megatron, torchtitan or DeepSpeed log, a trainer_state.json, a PyTorch profiler trace, "
      "a serving benchmark's JSON, measured runs as JSON lines, or a CSV with the columns gpu and "
      "time_us");
}

}  // namespace

Evidence read_evidence(const EvidenceFile& file) {
  Evidence evidence{file.path()};
  for (const Reader* reader : kReaders) {
    if (!reader->recognises(file)) continue;
    evidence.format = reader->format;
    reader->read(file, evidence);
    // A trainer's log may follow the output of other tools, but its JSON files hold nothing else.
    if (reader->share == FileShare::Whole || file.is_json()) break;
  }
  if (evidence.format.empty()) refuse_unknown_format(file);
  return evidence;
}

}  // namespace tp_plan
