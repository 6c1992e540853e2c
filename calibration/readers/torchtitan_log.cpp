#include <algorithm>
#include <utility>
#include <vector>

#include "calibration/readers/log_fields.hpp"
#include "calibration/readers/training_record.hpp"
#include "core/arithmetic.hpp"

// The output of torchtitan. Its reports give the tokens that a GPU trains on in a second.

namespace tp_plan {
namespace {

constexpr double kTitanGiB = 1 << 30;

/// Releases of 2024 call tokens words.
const char* token_rate_label(std::string_view line) {
  return mentions(line, "wps:") ? "wps:" : "tps:";
}

/// The last field shows that the line was not cut off.
bool is_titan_report(std::string_view line) {
  return mentions(line, "step:") && mentions(line, "loss:") &&
         mentions(text_after(line, token_rate_label(line)), "mfu:");
}

class TorchtitanLogParser {
 public:
  explicit TorchtitanLogParser(const std::string& path)
      : log_{.path = path,
             .title = "a torchtitan log",
             .targets = {"torchtitan"},
             .unit = PaceUnit::TokenOnGpu},
        reports_(path) {}

  void read(std::string_view line) {
    if (is_titan_report(line)) {
      read_report(line);
    } else {
      read_event(line);
      read_setup(line);
    }
  }

  TrainingRecord finish() {
    log_.conclude(reports_,
                  "add the output of the rank that logs the metrics, or run it for more than "
                  "metrics.log_freq steps");
    if (!token_flops_.empty()) {
      constexpr double kRounding = 1.03;
      const double flops = median(token_flops_);
      log_.state(JobFact::TokenFlops, JobValue::about(flops, flops / kRounding, flops * kRounding));
    }
    // Under a pipeline, a local batch is all the micro-batches together.
    if (const auto pp = log_.job.find(JobFact::Pp); pp != log_.job.end() && pp->second.most == 1)
      log_.state_number(JobFact::MicroBatch, local_batch_);
    return std::move(log_);
  }

 private:
  void read_report(std::string_view line) {
    const std::optional<std::int64_t> step = step_after(line, "step:");
    const std::optional<double> rate = pace_after(line, token_rate_label(line));
    if (!step || !rate) return;
    const std::optional<TimeStamp> stamp = time_stamp_in(line);
    reports_.add({*step, 1 / *rate, stamp ? std::optional(stamp->seconds) : std::nullopt});
    constexpr double kLeastExact = 20;  // The rate is rounded to whole tokens.
    const std::optional<double> tflops = pace_after(line, "tflops:");
    if (tflops >= 1 && *rate >= kLeastExact) token_flops_.push_back(*tflops * 1e12 / *rate);
    const std::optional<double> gib = pace_after(line, "memory:");
    if (!gib) return;
    const double before = log_.memory ? log_.memory->bytes : 0;
    log_.memory = {std::max(before, *gib * kTitanGiB), true};
    if (const auto share = number_before(line, "%)"); share >= 1)
      log_.gpu_bytes = *gib * kTitanGiB / (*share / 100);
  }

  void read_event(std::string_view line) {
    if (is_out_of_memory(line)) reports_.run_out_of_memory();
    if (mentions(line, "Training starts at step")) reports_.start();
    if (mentions(line, "validate step:")) reports_.disturb(Omission::Evaluation);
    if (mentions(line, "Saving the checkpoint") || mentions(line, "Staging the checkpoint"))
      reports_.disturb(Omission::Checkpoint);
    for (const char* label :
         {"profiler traces at step", "Dumping traces at step", "Dumping memory snapshot at step"}) {
      const std::optional<std::int64_t> step = step_after(line, label);
      if (!step) continue;
      reports_.disturb_step(*step, Omission::Profiled);
      reports_.disturb_step(*step + 1, Omission::Profiled);
    }
  }

  void read_setup(std::string_view line) {
    if (mentions(line, "device mesh with")) read_mesh(line);
    if (mentions(line, "Trainer is initialized with") || mentions(line, "Training starts at step"))
      read_batch(line);
    if (const auto count = number_before(line, " total parameters")) {
      constexpr double kPadding = 1.05;
      log_.state(JobFact::Parameters,
                 JobValue::about(*count, *count / kPadding, *count * kPadding));
    }
    if (const std::string_view device = text_after(line, "CUDA capacity: "); !device.empty())
      log_.gpu = device.substr(0, device.find(" with "));
    if (mentions(line, "Applied full activation") || mentions(line, "Applied FullActivationRemat"))
      log_.state(JobFact::Recompute, {"full"});
    if (mentions(line, "Applied selective activation"))
      log_.state(JobFact::Recompute, {"selective"});
  }

  void read_batch(std::string_view line) {
    std::optional<double> seq_len = pace_after(line, "maximum context length");
    if (!seq_len) seq_len = pace_after(line, "sequence length");
    log_.state_number(JobFact::SeqLen, seq_len);
    log_.state_number(JobFact::GlobalBatch, number_after(line, "global batch size"));
    if (const auto local = number_after(line, "local batch size")) local_batch_ = local;
    if (!seq_len) return;
    if (const auto tokens = number_before(line, " tokens per train step"))
      log_.state_number(JobFact::GlobalBatch, *tokens / *seq_len);
    if (const auto tokens = number_before(line, " tokens per DP rank"))
      local_batch_ = *tokens / *seq_len;
  }

  /// Such as "pp=1, dp_replicate=1, dp_shard=8, cp=1, tp=2, ep=1", or in earlier releases
  /// "['dp_shard', 'tp'], [8, 2]", which leaves out the axes of size 1.
  void read_mesh(std::string_view line) {
    std::vector<std::pair<std::string, double>> axes;
    if (const std::string_view lists = text_after(line, "mesh with ["); !lists.empty()) {
      const std::vector<std::string> names = split(lists.substr(0, lists.find(']')), ',');
      const std::vector<std::string> sizes = split(text_after(lists, "], ["), ',');
      for (std::size_t axis = 0; axis < std::min(names.size(), sizes.size()); ++axis)
        axes.emplace_back(replace_all(folded(names[axis]), "'", ""),
                          number_after("=" + sizes[axis], "=").value_or(1));
    } else {
      for (const std::string name : {"pp", "dp_replicate", "dp_shard", "cp", "tp"}) {
        if (const auto size = number_after(line, name + "=")) axes.emplace_back(name, *size);
      }
      log_.state_number(JobFact::Ep, number_after(line, "ep="));
    }
    if (axes.empty()) return;
    for (const auto& [fact, prefix] :
         {std::pair{JobFact::Gpus, ""}, std::pair{JobFact::Dp, "dp"}, std::pair{JobFact::Tp, "tp"},
          std::pair{JobFact::Pp, "pp"}, std::pair{JobFact::Cp, "cp"}}) {
      double product = 1;
      for (const auto& [name, size] : axes) product *= name.starts_with(prefix) ? size : 1;
      log_.state_number(fact, product);
    }
  }

  TrainingRecord log_;
  StepReports reports_;
  std::vector<double> token_flops_;
  std::optional<double> local_batch_;
};

}  // namespace

const TrainingReader kTorchtitanLogReader{
    .format = "torchtitan",
    .recognises =
        [](const EvidenceFile& file) {
          return !file.is_json() && (mentions(file.text(), "[titan]") ||
                                     std::ranges::any_of(file.lines(), is_titan_report));
        },
    .read =
        [](const EvidenceFile& file) {
          TorchtitanLogParser parser(file.path());
          for (const std::string& line : file.lines()) parser.read(line);
          return parser.finish();
        }};

}  // namespace tp_plan
