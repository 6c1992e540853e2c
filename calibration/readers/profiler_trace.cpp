#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <unordered_map>
#include <vector>

#include "calibration/readers/kernel_names.hpp"
#include "calibration/readers/log_fields.hpp"
#include "calibration/readers/trace_events.hpp"
#include "calibration/readers/training_record.hpp"
#include "core/error.hpp"

// A trace of PyTorch's profiler. The GPU runs behind the host, so a kernel belongs to the step in
// which it was launched, and a step lasts until its last kernel has ended.

namespace tp_plan {
namespace {

struct TracedKernel {
  std::string_view kind;
  double start_us = 0;
  double duration_us = 0;
  std::optional<double> correlation;
};

struct TracedStep {
  std::int64_t number = 0;
  double start_us = 0;
  double end_us = 0;
  std::map<std::string_view, double> busy_us{};
};

class ProfilerTraceParser {
 public:
  void take(const TraceEvent& event) {
    const std::string category = lower_case(event.category);
    if (category == "kernel") {
      add_kernel(event, kind_of(event));
    } else if (category.ends_with("memcpy") || category.ends_with("memset")) {
      const bool crosses = mentions(event.name, "HtoD") || mentions(event.name, "DtoH");
      add_kernel(event, crosses ? "host_copy" : "copies");
    } else if (category.ends_with("runtime") || category == "cuda_driver") {
      if (event.correlation) launches_[*event.correlation] = event.start_us;
    } else if (category != "gpu_user_annotation") {
      if (event.name.starts_with("Optimizer.step#")) ++optimizer_steps_;
      if (const auto number = step_after(event.name, "ProfilerStep#"))
        marked_[*number] = {*number, event.start_us, event.start_us + event.duration_us};
    }
  }

  TrainingRecord finish(const std::string& path, const TraceHeader& header) {
    TrainingRecord record{.path = path, .title = "a PyTorch profiler trace"};
    if (header.rank) record.title += fmt::format(" of rank {:.0f}", *header.rank);
    record.state_number(JobFact::Gpus, header.world_size);
    record.gpu = header.gpu;
    record.gpu_bytes = header.gpu_bytes;
    const std::vector<TracedStep> steps = steps_with_kernels(path);
    StepReports reports(path);
    // The profiler counts from 0. Its schedule has skipped the warm-up before any later step, and a
    // lone step is all there is to show.
    const std::int64_t offset = steps.size() == 1 ? 2 : 1;
    for (const TracedStep& step : steps)
      reports.add({step.number + offset, (step.end_us - step.start_us) / 1e6});
    SteadySteps steady = reports.steady();
    steady.counted = std::ssize(steady.reports);
    TracedWork& work = record.work.emplace();
    for (const TracedStep& step : steps) {
      if (!steady.reports.contains(step.number + offset)) continue;
      for (const auto& [kind, busy_us] : step.busy_us)
        work.seconds[std::string(kind)] += busy_us / 1e6 / static_cast<double>(steady.counted);
    }
    record.steps = std::move(steady);
    work.is_whole_step = optimizer_steps_ > 0 || work.seconds.contains("optimizer");
    fold_own_kinds(work);
    return record;
  }

 private:
  /// A trace has few distinct names, and many kernels of each.
  std::string_view kind_of(const TraceEvent& event) {
    const auto [known, is_new] = kinds_.try_emplace(event.collective + '\n' + event.name);
    if (is_new) known->second = kind_of_kernel(event.name, event.collective);
    return known->second;
  }

  void add_kernel(const TraceEvent& event, std::string_view kind) {
    if (event.duration_us <= 0) return;
    kernels_[event.device].push_back({kind, event.start_us, event.duration_us, event.correlation});
  }

  /// A rank may run a few kernels on the host's first GPU before it has chosen its own.
  [[nodiscard]] const std::vector<TracedKernel>& own_kernels(const std::string& path) const {
    if (kernels_.empty())
      throw InputError(path + ": is a trace without any kernel of a GPU",
                       "profile with torch.profiler.ProfilerActivity.CUDA among the activities");
    return std::ranges::max_element(kernels_, {},
                                    [](const auto& device) { return device.second.size(); })
        ->second;
  }

  [[nodiscard]] double launch_of(const TracedKernel& kernel) const {
    const auto launch = kernel.correlation ? launches_.find(*kernel.correlation) : launches_.end();
    return launch == launches_.end() ? kernel.start_us : launch->second;
  }

  [[nodiscard]] std::vector<TracedStep> steps_with_kernels(const std::string& path) const {
    const std::vector<TracedKernel>& kernels = own_kernels(path);
    std::vector<TracedStep> steps;
    steps.reserve(marked_.size() + 1);
    for (const auto& [number, step] : marked_) steps.push_back(step);
    if (steps.empty() && optimizer_steps_ > 1)
      throw InputError(
          fmt::format("{}: has {} steps of an optimizer, but no ProfilerStep that tells them apart",
                      path, optimizer_steps_),
          "give the profiler a schedule, and call its step() after each training step");
    if (steps.empty()) {
      const auto launch = [&](const TracedKernel& kernel) { return launch_of(kernel); };
      const auto [first, last] = std::ranges::minmax(kernels, {}, launch);
      steps.push_back({0, launch_of(first), launch_of(last)});
    }
    std::ranges::sort(steps, {}, &TracedStep::start_us);
    const std::vector<TracedStep> on_host = steps;
    for (const TracedKernel& kernel : kernels) {
      const double launch_us = launch_of(kernel);
      const auto next = std::ranges::upper_bound(on_host, launch_us, {}, &TracedStep::start_us);
      if (next == on_host.begin() || launch_us > std::prev(next)->end_us) continue;
      TracedStep& step = steps[next - on_host.begin() - 1];
      step.busy_us[kernel.kind] += kernel.duration_us;
      step.end_us = std::max(step.end_us, kernel.start_us + kernel.duration_us);
    }
    for (std::size_t index = 1; index < steps.size(); ++index)
      steps[index].start_us = std::max(steps[index].start_us, steps[index - 1].end_us);
    // The profiler opens one more step before it stops.
    std::erase_if(steps, [](const TracedStep& step) {
      return step.busy_us.empty() || step.end_us <= step.start_us;
    });
    if (steps.empty())
      throw InputError(path + ": has no kernel that was launched within a ProfilerStep",
                       "profile at least one whole step");
    return steps;
  }

  static void fold_own_kinds(TracedWork& work) {
    double all_s = 0;
    for (const auto& [kind, seconds] : work.seconds) all_s += seconds;
    const auto move_to = [&](std::string_view kind, std::string_view other) {
      const auto entry = work.seconds.extract(std::string(kind));
      if (entry) work.seconds[std::string(other)] += entry.mapped();
      return entry ? entry.mapped() : 0;
    };
    // A language model's vision tower or short convolutions take a far smaller share.
    constexpr double kMostInLanguageModels = 0.15;
    work.is_convolutional =
        move_to(kConvolutionKernels, kOtherKernels) > kMostInLanguageModels * all_s;
    work.exchanges_experts = move_to(kExpertExchangeKernels, "all_to_all") > 0;
  }

  std::map<double, std::vector<TracedKernel>> kernels_;  // by device
  std::unordered_map<double, double> launches_;          // by correlation
  std::unordered_map<std::string, std::string_view> kinds_;
  std::map<std::int64_t, TracedStep> marked_;
  int optimizer_steps_ = 0;
};

TrainingRecord read_profiler_trace(const EvidenceFile& file) {
  ProfilerTraceParser parser;
  const TraceHeader header = read_trace_events(
      file.path(), file.text(), [&](const TraceEvent& event) { parser.take(event); });
  return parser.finish(file.path(), header);
}

}  // namespace

const TrainingReader kProfilerTraceReader{
    .format = "trace",
    .recognises =
        [](const EvidenceFile& file) {
          return file.is_json() && (mentions(file.text(), R"("traceEvents")") ||
                                    mentions(file.text(), R"("deviceProperties")"));
        },
    .read = read_profiler_trace};

}  // namespace tp_plan
