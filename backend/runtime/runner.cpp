#include "backend/runtime/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// What a rank tells the others after a step. The seconds of its timers follow.
struct RankReport {
  double time_s = 0;
  double first_token_s = 0;
  double loss = 0;
  double balancing_loss = 0;
  double squared_gradient_norm = 0;
  std::int64_t bytes_moved = 0;
  std::int64_t peak_memory_bytes = 0;
  std::int64_t offloaded_bytes = 0;
};

std::string report_of(const Executor& executor, const Executor::Outcome& outcome, double time_s,
                      double first_token_s) {
  const auto total = [&](const std::optional<BufferRef>& ref) {
    return ref ? executor.read(*ref, 0, 0, DType::Fp32, 1)[0] : 0;
  };
  const RankReport report{time_s,
                          first_token_s,
                          total(executor.stage_program().loss),
                          total(executor.stage_program().balancing_loss),
                          total(executor.stage_program().squared_gradient_norm),
                          outcome.bytes_moved,
                          executor.high_water_bytes(),
                          executor.host_high_water_bytes()};
  return std::string(reinterpret_cast<const char*>(&report), sizeof report)
      .append(reinterpret_cast<const char*>(outcome.seconds.data()),
              outcome.seconds.size() * sizeof(double));
}

/// `reports` are those of all ranks, in order.
StepResult combine(std::string_view reports, const Program& program, bool on_gpus) {
  const auto take = [&](void* into, std::size_t bytes) {
    ensure(bytes <= reports.size(), "a rank's report is cut short");
    std::memcpy(into, reports.data(), bytes);
    reports.remove_prefix(bytes);
  };
  StepResult result{{}, std::vector<std::vector<double>>(program.stage_programs.size())};
  StepStatistics& statistics = result.statistics;
  for (int rank = 0; rank < program.ranks(); ++rank) {
    const StageProgram& stage_program = program.stage_program_of(rank);
    const std::vector<CountedInstruction> instructions = counted_instructions(stage_program);
    RankReport report;
    std::vector<double> seconds(instructions.size());
    take(&report, sizeof report);
    take(seconds.data(), seconds.size() * sizeof(double));

    statistics.time_s = std::max(statistics.time_s, report.time_s);
    statistics.first_token_s = std::max(statistics.first_token_s, report.first_token_s);
    if (stage_program.loss) statistics.loss = report.loss;
    if (stage_program.squared_gradient_norm)
      statistics.gradient_norm = std::sqrt(report.squared_gradient_norm);
    RankStatistics& own = statistics.ranks.emplace_back(
        0, 0, 0, report.bytes_moved, report.peak_memory_bytes, report.offloaded_bytes);
    std::vector<double>& of_stage = result.seconds[program.stage_of(rank)];
    if (of_stage.empty()) {
      of_stage = seconds;
      statistics.balancing_loss += report.balancing_loss;  // each stage has its own layers'
    }
    for (int i = 0; i < length(instructions); ++i) {
      const bool communicates = instructions[i].instruction->communicates();
      (communicates ? own.communication_s : own.compute_s) += seconds[i];
      // A GPU waits for its partners inside NCCL's kernel, so only the last one to arrive measures
      // the communication alone.
      of_stage[i] = on_gpus && communicates ? std::min(of_stage[i], seconds[i])
                                            : std::max(of_stage[i], seconds[i]);
    }
  }
  for (RankStatistics& rank : statistics.ranks)
    rank.wait_s = std::max(0.0, statistics.time_s - rank.compute_s - rank.communication_s);
  return result;
}

}  // namespace

StepResult measure_step(const Program& program, const ExecutionContext& execution, Ranks& ranks,
                        int step, const RankStep& work) {
  std::vector<std::string> reports(program.ranks());
  execution.world->exchange("", fmt::format("to begin step {}", step));
  const auto elapsed_s = [start = std::chrono::steady_clock::now()] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  ranks.together([&](Executor& executor) {
    double first_token_s = 0;
    const Executor::Outcome outcome = work(executor, [&] { first_token_s = elapsed_s(); });
    reports[executor.rank()] = report_of(executor, outcome, elapsed_s(), first_token_s);
  });
  const std::vector<std::string> all =
      execution.world->exchange(join(reports, ""), fmt::format("to end step {}", step));
  return combine(join(all, ""), program, execution.gpus != nullptr);
}

}  // namespace tp_plan
