#include <algorithm>
#include <map>
#include <utility>

#include "calibration/readers/log_fields.hpp"
#include "calibration/readers/megatron_arguments.hpp"
#include "calibration/readers/training_record.hpp"

// The output of Megatron-LM and of its forks. The first rank prints the arguments, the last rank
// the iterations, and one replica its memory.

namespace tp_plan {
namespace {

constexpr std::string_view kArgumentsHead = "--- arguments ---";
constexpr std::string_view kIterationTime = "elapsed time per iteration (";

class MegatronLogParser {
 public:
  explicit MegatronLogParser(const std::string& path)
      : log_{.path = path, .title = "a Megatron log", .targets = {"megatron", "deepspeed"}},
        reports_(path) {}

  void read(std::string_view line) {
    if (mentions(line, kArgumentsHead)) {
      end_arguments();
      log_.arguments.clear();
      is_in_arguments_ = true;
      reports_.start();
    } else if (mentions(line, kIterationTime)) {
      end_arguments();
      read_iteration(line);
    } else if (mentions(line, "end of arguments")) {
      end_arguments();
    } else if (is_in_arguments_) {
      read_argument(line);
    } else {
      read_event(line);
    }
    read_memory(line);
  }

  TrainingRecord finish() {
    end_arguments();
    mark_ramp_up();
    if (has_sockets_ && spans_nodes_)
      log_.caveats.emplace_back(
          "NCCL used TCP sockets between the nodes, which are far slower than a network with RDMA. "
          "Time the links with nccl-tests, and calibrate on them too.");
    if (log_.memory) log_.memory->is_lower_bound = !has_settled_memory_;
    log_.conclude(reports_,
                  "the last rank prints the iterations, so add the last node's output; or run it "
                  "for more than --log-interval steps");
    return std::move(log_);
  }

 private:
  /// Such as "  num_layers .......... 32".
  void read_argument(std::string_view line) {
    const std::size_t dots = line.find(" ..");
    if (dots == std::string_view::npos) return;
    const std::string_view name = line.substr(0, dots);
    const std::size_t value = std::min(line.find_first_not_of('.', dots + 1), line.size());
    log_.arguments.emplace(name.substr(name.find_last_of(" \t") + 1), trimmed(line.substr(value)));
  }

  void end_arguments() {
    if (!std::exchange(is_in_arguments_, false)) return;
    state_megatron_job(log_);
    const MegatronArguments arguments(log_);
    if (!arguments.is_on("profile")) return;
    // Steps are counted from 0 there, and the step after the last one waits for the trace's file.
    constexpr std::int64_t kMostMarked = 10'000;
    const std::int64_t first = arguments.count("profile_step_start").value_or(0) + 1;
    const std::int64_t last = arguments.count("profile_step_end").value_or(0) + 1;
    for (std::int64_t step = first; step <= std::min(last, first + kMostMarked); ++step)
      reports_.disturb_step(step, Omission::Profiled);
  }

  void read_iteration(std::string_view line) {
    const std::optional<std::int64_t> step = step_after(line, "iteration ");
    const std::optional<double> in_ms = pace_after(line, "elapsed time per iteration (ms)");
    const std::optional<double> in_s = pace_after(line, "elapsed time per iteration (s)");
    // Without the bar, the line was cut off, perhaps within the number.
    if (!step || !mentions(text_after(line, kIterationTime), "|") || (!in_ms && !in_s)) return;
    StepReport report{*step, in_ms ? *in_ms / 1e3 : in_s.value_or(0)};
    if (number_after(line, "number of skipped iterations") > 0)
      report.omission = Omission::Overflow;
    reports_.add(report);
    if (const auto batch = number_after(line, "global batch size")) batches_[*step] = *batch;
    if (const auto stamp = time_stamp_in(line)) log_.year = stamp->year;
  }

  void read_event(std::string_view line) {
    if (is_out_of_memory(line)) reports_.run_out_of_memory();
    if (const auto step = step_after(line, "saving checkpoint at iteration"))
      reports_.disturb_step(*step + 1, Omission::Checkpoint);
    if (const auto step = step_after(line, "loss at iteration"))
      reports_.disturb_step(*step + 1, Omission::Evaluation);
    // Scripts that drive PyTorch's profiler or its execution trace by themselves say so.
    for (const char* words : {"Kineto trace", "ET observer", "profiler trace"}) {
      if (mentions(line, words)) reports_.disturb(Omission::Profiled);
    }
    if (const auto tokens = number_after(line, "padded vocab (size")) {
      // A config's vocabulary is often padded beyond its tokenizer's.
      constexpr double kPadding = 1.05;
      log_.state(JobFact::Vocabulary,
                 JobValue::about(*tokens, *tokens / kPadding, *tokens * kPadding));
      log_.arguments["vocab_size"] = std::to_string(static_cast<std::int64_t>(*tokens));
    }
    if (const auto stamp = mentions(line, "] datetime:") ? time_stamp_in(line) : std::nullopt)
      log_.year = stamp->year;
    read_network(line);
  }

  void read_network(std::string_view line) {
    has_sockets_ = has_sockets_ || mentions(line, "NCCL INFO Using network Socket");
    // NCCL describes each communicator, and the one of all ranks spans all nodes.
    spans_nodes_ = spans_nodes_ || number_after(line, "nNodes") > 1;
    const auto gpus = log_.job.find(JobFact::Gpus);
    const std::optional<double> local = number_after(line, "localRanks");
    if (local && gpus != log_.job.end() && number_after(line, "nRanks") == gpus->second.least)
      log_.gpus_per_node = static_cast<int>(std::min(*local, 1e6));
  }

  /// Ranks print at the same moment, so a line may hold several reports.
  void read_memory(std::string_view line) {
    constexpr double kMiB = 1 << 20;
    for (std::size_t at = line.find("[Rank "); at != std::string_view::npos;) {
      const std::size_t next = line.find("[Rank ", at + 1);
      const std::string_view report = line.substr(at, next - at);
      at = next;
      const std::optional<std::int64_t> step = step_after(report, "(after");
      const std::optional<double> peak = pace_after(report, "max allocated");
      if (!step || !peak || !mentions(report, "max reserved")) continue;
      LoggedMemory& memory = log_.memory ? *log_.memory : log_.memory.emplace();
      memory.bytes = std::max(memory.bytes, *peak * kMiB);
      memory.ranks.push_back(step_after(report, "[Rank").value_or(0));
      // A job that resumes has loaded its optimizer's state before its first step.
      has_settled_memory_ = has_settled_memory_ || *step > 1;
    }
  }

  void mark_ramp_up() {
    if (batches_.empty()) return;
    if (!log_.job.contains(JobFact::GlobalBatch))
      log_.state_number(JobFact::GlobalBatch, batches_.rbegin()->second);
    const double full = log_.job.at(JobFact::GlobalBatch).least;
    for (const auto& [step, batch] : batches_) {
      if (batch != full) reports_.disturb_step(step, Omission::RampUp);
    }
  }

  TrainingRecord log_;
  StepReports reports_;
  std::map<std::int64_t, double> batches_;
  bool is_in_arguments_ = false;
  bool has_settled_memory_ = false;
  bool has_sockets_ = false;
  bool spans_nodes_ = false;
};

}  // namespace

const TrainingReader kMegatronLogReader{
    .format = "megatron",
    .recognises =
        [](const EvidenceFile& file) {
          return !file.is_json() &&
                 (mentions(file.text(), kIterationTime) || mentions(file.text(), kArgumentsHead));
        },
    .read =
        [](const EvidenceFile& file) {
          MegatronLogParser parser(file.path());
          for (const std::string& line : file.lines()) parser.read(line);
          return parser.finish();
        }};

}  // namespace tp_plan
