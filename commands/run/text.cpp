#include <fmt/format.h>

#include <algorithm>

#include "commands/common/metrics.hpp"
#include "commands/common/table.hpp"
#include "commands/run/running.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

std::string ranks_text(const StepStatistics& step) {
  const bool offloads = std::ranges::any_of(step.ranks, &RankStatistics::offloaded_bytes);
  Table table(offloads ? ">>>>>>>" : ">>>>>>");
  const auto add = [&](std::vector<std::string> cells) {
    if (!offloads) cells.pop_back();
    table.add(std::move(cells));
  };
  add({"rank", "compute", "communication", "waiting", "moved", "peak memory", "offloaded"});
  int index = 0;
  for (const RankStatistics& rank : step.ranks) {
    add({std::to_string(index++), format_seconds(rank.compute_s),
         format_seconds(rank.communication_s), format_seconds(rank.wait_s),
         format_bytes(rank.bytes_moved), format_bytes(rank.peak_memory_bytes),
         format_bytes(rank.offloaded_bytes)});
  }
  return table.text();
}

}  // namespace

std::string run_text(const Plan& plan, const Measurements& measurements, int processes) {
  constexpr int kShownAtEachEnd = 10;
  Table steps(">>>>>");
  const bool generates = measurements.output_len > 0;
  steps.add({"step", generates ? "first token" : "loss",
             generates ? "later tokens" : "gradient norm", "time", "parallel efficiency"});
  const int count = length(measurements.steps);
  for (int index = 0; index < count; ++index) {
    if (index >= kShownAtEachEnd && index < count - kShownAtEachEnd) {
      if (index == kShownAtEachEnd) steps.add_line(" ...");
      continue;
    }
    const StepStatistics& step = measurements.steps[index];
    steps.add({std::to_string(index + 1),
               generates ? format_seconds(step.first_token_s) : fmt::format("{:.4f}", step.loss),
               generates ? format_seconds(step.time_s - step.first_token_s)
                         : fmt::format("{:#.4g}", step.gradient_norm),
               format_seconds(step.time_s), percent(step.parallel_efficiency())});
  }
  const std::string where =
      measurements.device_kind == DeviceKind::Gpu
          ? "on " + counted(measurements.ranks(), "GPU")
          : fmt::format("as {} on {}",
                        processes > 1 ? fmt::format("{} processes", processes)
                                      : counted(measurements.ranks(), "thread"),
                        counted(measurements.host_cores, "core"));
  const std::string times = generates ? fmt::format("First tokens after {}, then {} a token",
                                                    format_seconds(measurements.first_token_s()),
                                                    format_seconds(measurements.token_s()))
                                      : "Median step " + format_seconds(measurements.step_time_s());
  return fmt::format("{}, {}, in {} {}\n\n{}\nThe last step\n{}\n{}, {} {}/s\n", plan.graph.name,
                     describe_layout(plan),
                     name_of(measurements.dtype.value_or(plan.workload.dtype)), where, steps.text(),
                     ranks_text(measurements.steps.back()), times,
                     format_count(throughput(plan, measurements.step_time_s())),
                     plan.graph.uses_dim(kSeqDim) ? "tokens" : "samples");
}

}  // namespace tp_plan
