#include "commands/common/timed_run.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "backend/runtime/generator.hpp"
#include "backend/runtime/trainer.hpp"
#include "commands/common/execution_context.hpp"
#include "core/arithmetic.hpp"
#include "core/host.hpp"
#include "planner/lowering/lower.hpp"
#include "planner/plan_file.hpp"
#include "simulator/simulate.hpp"

namespace tp_plan {
namespace {

constexpr std::size_t kStepsKept = 100;
constexpr std::size_t kLossesKept = 10'000;

std::unique_ptr<Runner> runner_for(Program program, RunSettings settings,
                                   const ExecutionContext& context) {
  if (program.generation)
    return std::make_unique<Generator>(std::move(program), std::move(settings), context);
  return std::make_unique<Trainer>(std::move(program), std::move(settings), context);
}

/// The tag that pairs a send between pipeline stages with its receive. Nothing for any other
/// instruction.
std::optional<int> stage_message_tag(const Instruction& instruction) {
  const auto* transfer = std::get_if<Transfer>(&instruction.action);
  if (transfer == nullptr) return std::nullopt;
  const std::optional<Message>& message = transfer->send ? transfer->send : transfer->receive;
  return message && message->peer.period > 0 ? std::optional(message->tag) : std::nullopt;
}

/// On a GPU, the time of a send or a receive includes the wait for the other stage, inside NCCL's
/// kernel. The shorter of the two times is closer to the transfer alone, so both ends get it.
void leave_out_stage_waits(const Program& program, StepResult& result) {
  std::map<int, std::vector<double*>> ends;
  for (int stage_program = 0; stage_program < length(program.stage_programs); ++stage_program) {
    const std::vector<CountedInstruction> instructions =
        counted_instructions(program.stage_programs[stage_program]);
    for (int index = 0; index < length(instructions); ++index) {
      if (const auto tag = stage_message_tag(*instructions[index].instruction))
        ends[*tag].push_back(&result.seconds[stage_program][index]);
    }
  }
  for (const auto& [tag, times] : ends) {
    if (times.size() == 2) *times[0] = *times[1] = std::min(*times[0], *times[1]);
  }
}

/// The memory that the plans measured together may take on each rank: half of what is free. The
/// first process decides for all.
std::int64_t memory_for_turns(int ranks, const ExecutionContext& context) {
  const int on_host =
      context.world->processes() != nullptr ? length(context.world->neighbours()) : ranks;
  const std::int64_t own = context.gpus != nullptr
                               ? context.gpus->describe(context.first_gpu).free_bytes
                               : host_memory_bytes() / on_host;
  return std::stoll(context.world->exchange(std::to_string(own / 2), "to size their memory")[0]);
}

}  // namespace

TimedRun::TimedRun(Plan plan, Program program, RunSettings settings,
                   const ExecutionContext& context)
    : plan_(std::move(plan)),
      cores_(context.gpus == nullptr ? context.world->cores() : 0),
      keeps_all_steps_(!settings.data),
      has_timings_(settings.is_timed || context.gpus == nullptr),
      first_step_(settings.start.steps + 1),
      runner_(runner_for(std::move(program), std::move(settings), context)) {}

const StepStatistics& TimedRun::step(HostTensors* dump) {
  StepResult result = runner_->step(dump);
  if (plan_.cluster.device.kind == DeviceKind::Gpu)
    leave_out_stage_waits(runner_->program(), result);
  if (steps_.size() == 1 || seconds_.size() == kStepsKept) seconds_.pop_front();
  seconds_.push_back(std::move(result.seconds));
  if (!keeps_all_steps_ && steps_.size() == kStepsKept) {
    earlier_losses_.push_back(steps_.front().loss);
    steps_.pop_front();
  }
  if (earlier_losses_.size() > kLossesKept - kStepsKept) {
    earlier_losses_.pop_front();
    ++first_step_;
  }
  const StepStatistics& statistics = steps_.emplace_back(std::move(result.statistics));
  if (!std::isfinite(statistics.loss) || !std::isfinite(statistics.gradient_norm)) {
    throw RunError(fmt::format(
        "step {} has loss {} and gradient norm {}\n  lower --lr, or check the weights{}",
        first_step_ - 1 + length(earlier_losses_) + length(steps_), statistics.loss,
        statistics.gradient_norm,
        plan_.workload.dtype == DType::Fp16 ? "; bf16 overflows less than fp16" : ""));
  }
  return statistics;
}

Measurements TimedRun::measurements() const {
  const DeviceSpec& device = plan_.cluster.device;
  Measurements measured{
      plan_fingerprint(plan_), device.kind, cores_, false, {steps_.begin(), steps_.end()}, {},
      plan_.workload.dtype};
  measured.first_step = first_step_;
  measured.earlier_losses.assign(earlier_losses_.begin(), earlier_losses_.end());
  if (const auto* generator = dynamic_cast<const Generator*>(runner_.get()))
    measured.output_len = generator->tokens_made();
  const bool on_cpus = device.kind == DeviceKind::Cpu;
  if (!on_cpus) measured.attention = device.attention;
  if (!has_timings_) return measured;
  measured.timings = timings();
  if (on_cpus && plan_.layout.pp == 1) return measured;
  Cluster timed = plan_.cluster;
  timed.jitter = 1;
  timed.host_cores = cores_;
  for (const SignatureTiming& timing : measured.timings)
    timed.timings[timing.signature] = timing.seconds;
  measured.replayed_s = predict(runner_->program(), natively(timed)).step_time_s;
  return measured;
}

std::vector<SignatureTiming> TimedRun::timings() const {
  struct Totals {
    std::int64_t calls = 0;
    std::vector<double> seconds;  // For each step after the warm-up.
  };
  const Program& program = runner_->program();
  std::map<Signature, Totals> totals;
  for (int stage_program = 0; stage_program < length(program.stage_programs); ++stage_program) {
    const std::vector<CountedInstruction> instructions =
        counted_instructions(program.stage_programs[stage_program]);
    for (int index = 0; index < length(instructions); ++index) {
      // On a GPU a decode step is one CUDA graph, whose instructions have no times of their own.
      const bool is_recorded =
          instructions[index].task->decodes() && plan_.cluster.device.kind == DeviceKind::Gpu;
      if (is_recorded || instructions[index].calls == 0) continue;
      Totals& total = totals[signature_of(instructions[index].instruction->action, program.mesh,
                                          plan_.platform())];
      total.calls += instructions[index].calls;
      total.seconds.resize(seconds_.size());
      for (int i = 0; i < length(seconds_); ++i)
        total.seconds[i] += seconds_[i][stage_program][index];
    }
  }
  constexpr double kClockTick = 1e-9;
  std::vector<SignatureTiming> rows;
  rows.reserve(totals.size());
  for (const auto& [signature, total] : totals) {
    rows.push_back(
        {signature, total.calls,
         std::max(kClockTick, median(total.seconds) / static_cast<double>(total.calls))});
  }
  return rows;
}

std::vector<Measurements> measure_in_turn(const std::vector<Plan>& plans, int steps,
                                          const ExecutionContext& context,
                                          const Reporter& reporter) {
  const std::int64_t memory = memory_for_turns(plans.front().cluster.devices, context);
  std::vector<Measurements> measured;
  while (measured.size() < plans.size()) {
    std::deque<TimedRun> runs;
    std::int64_t bytes = 0;
    for (std::size_t next = measured.size(); next < plans.size(); ++next) {
      check_launch(plans[next], *context.world);
      bytes += predict(lower(plans[next]), plans[next].platform()).fullest_stage().device_bytes;
      if (!runs.empty() && bytes > memory) break;
      // All processes must fail together. One that failed alone would hang while it closed the
      // communicators of the earlier runs.
      context.world->together("to set a plan up", [&] {
        Plan plan = plans[next];
        Program program = program_to_run(plan, {}, context, reporter);
        runs.emplace_back(std::move(plan), std::move(program), RunSettings{}, context);
      });
    }
    for (int step = 1; step <= steps; ++step) {
      for (std::size_t i = 0; i < runs.size(); ++i) {
        reporter.progress(fmt::format("measuring plan {} of {}, step {} of {}",
                                      measured.size() + i + 1, plans.size(), step, steps));
        runs[i].step();
      }
    }
    for (const TimedRun& run : runs) measured.push_back(run.measurements());
  }
  return measured;
}

}  // namespace tp_plan
