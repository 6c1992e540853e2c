#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "commands/common/metrics.hpp"
#include "commands/common/table.hpp"
#include "commands/run/running.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

std::string ranks_text(const StepStatistics& step, bool is_timed) {
  const bool offloads = std::ranges::any_of(step.ranks, &RankStatistics::offloaded_bytes);
  Table table(std::string((is_timed ? 6 : 3) + (offloads ? 1 : 0), '>'));
  const auto add = [&](std::vector<std::string> cells) {
    if (!offloads) cells.pop_back();
    if (!is_timed) cells.erase(cells.begin() + 1, cells.begin() + 4);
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

std::string steps_text(const Measurements& measurements) {
  constexpr int kShownAtEachEnd = 10;
  const bool generates = measurements.output_len > 0;
  const bool is_timed = !measurements.timings.empty();
  Table table(is_timed ? ">>>>>" : ">>>>");
  const auto add = [&](std::vector<std::string> cells) {
    if (!is_timed) cells.pop_back();
    table.add(std::move(cells));
  };
  add({"step", generates ? "first token" : "loss", generates ? "later tokens" : "gradient norm",
       "time", "parallel efficiency"});
  const int earlier = length(measurements.earlier_losses);
  const int count = earlier + length(measurements.steps);
  for (int index = 0; index < count; ++index) {
    const std::string number = std::to_string(measurements.first_step + index);
    if (index >= kShownAtEachEnd && index < count - kShownAtEachEnd) {
      if (index == kShownAtEachEnd) table.add_line(" ...");
    } else if (index < earlier) {
      add({number, fmt::format("{:.4f}", measurements.earlier_losses[index]), "", "", ""});
    } else if (const StepStatistics& step = measurements.steps[index - earlier]; generates) {
      add({number, format_seconds(step.first_token_s),
           format_seconds(step.time_s - step.first_token_s), format_seconds(step.time_s),
           percent(step.parallel_efficiency())});
    } else {
      add({number, fmt::format("{:.4f}", step.loss),
           step.is_skipped ? "overflowed" : fmt::format("{:#.4g}", step.gradient_norm),
           format_seconds(step.time_s), percent(step.parallel_efficiency())});
    }
  }
  return table.text();
}

/// The held-out losses, or the start of each generated sequence.
std::string results_text(const Measurements& measurements) {
  constexpr int kMostRows = 10;
  constexpr int kMostIds = 12;
  const bool generates = !measurements.generated.empty();
  if (!generates && measurements.evaluations.empty()) return "";
  Table table(generates ? ">><" : ">>>");
  table.add({generates ? "prompt" : "step", generates ? "tokens" : "held-out loss",
             generates ? "ids" : "labels"});
  for (const auto& [step, loss, labels] :
       measurements.evaluations |
           std::views::drop(std::max(0, length(measurements.evaluations) - kMostRows)))
    table.add({std::to_string(step), fmt::format("{:.4f}", loss), std::to_string(labels)});
  int prompt = 0;
  for (const std::vector<std::int32_t>& ids : measurements.generated | std::views::take(kMostRows))
    table.add({std::to_string(++prompt), std::to_string(ids.size()),
               fmt::format("{}{}", fmt::join(ids | std::views::take(kMostIds), " "),
                           length(ids) > kMostIds ? " ..." : "")});
  return table.text() + "\n";
}

}  // namespace

std::string run_text(const Plan& plan, const Measurements& measurements, int processes) {
  const bool generates = measurements.output_len > 0;
  const std::string where =
      measurements.device_kind == DeviceKind::Gpu
          ? "on " + counted(measurements.ranks(), "GPU")
          : fmt::format("as {} on {}",
                        processes > 1 ? fmt::format("{} processes", processes)
                                      : counted(measurements.ranks(), "thread"),
                        counted(measurements.host_cores, "core"));
  const auto& inference = plan.workload.inference;
  const double share_made = inference ? static_cast<double>(measurements.output_len) /
                                            static_cast<double>(inference->output_len)
                                      : 1;
  const std::string times = generates ? fmt::format("First tokens after {}, then {} a token",
                                                    format_seconds(measurements.first_token_s()),
                                                    format_seconds(measurements.token_s()))
                                      : "Median step " + format_seconds(measurements.step_time_s());
  return fmt::format("{}, {}, in {} {}\n\n{}\n{}The last step\n{}\n{}, {} {}/s\n", plan.graph.name,
                     describe_layout(plan),
                     name_of(measurements.dtype.value_or(plan.workload.dtype)), where,
                     steps_text(measurements), results_text(measurements),
                     ranks_text(measurements.steps.back(), !measurements.timings.empty()), times,
                     format_count(throughput(plan, measurements.step_time_s()) * share_made),
                     plan.graph.uses_dim(kSeqDim) ? "tokens" : "samples");
}

}  // namespace tp_plan
