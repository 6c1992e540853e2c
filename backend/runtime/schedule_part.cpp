#include "backend/runtime/schedule_part.hpp"

#include <algorithm>

#include "backend/runtime/custom_kernels.hpp"
#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// A chunked loss is computed in the backward pass, so all stages must run that too.
bool has_loss_in_backward(const Program& program) {
  return std::ranges::any_of(program.stage_programs, [](const StageProgram& stage_program) {
    return stage_program.output && !stage_program.output->chunks.empty();
  });
}

bool draws_mask(const Kernel& kernel) {
  const auto* attention = std::get_if<AttentionOptions>(&kernel.options);
  return kernel.kind == KernelKind::Dropout ||
         (attention != nullptr && attention->dropout.probability > 0);
}

bool suits_graph(const Instruction& instruction, bool records_communication) {
  const auto counts_on_host = [](const auto& action) {
    return action.routing && !action.routing->on_device;
  };
  if (const auto* kernel = std::get_if<Kernel>(&instruction.action))
    return custom_options(instruction) == nullptr && !draws_mask(*kernel) &&
           !counts_on_host(*kernel);
  const auto* collective = std::get_if<Collective>(&instruction.action);
  if (collective != nullptr && collective->kind == CommKind::HostCopy) return true;
  return records_communication && (collective == nullptr || !counts_on_host(*collective));
}

}  // namespace

std::vector<SelectedEntry> select_entries(const Program& program, const StageProgram& stage_program,
                                          const SchedulePart& part, bool evaluates) {
  const Phase last_needed =
      has_loss_in_backward(program) ? Phase::WeightGradient : Phase::SendOutput;
  std::vector<SelectedEntry> selected;
  std::vector<std::int64_t> earlier_runs(stage_program.tasks.size());
  for (const ScheduleEntry& entry : stage_program.schedule) {
    const Task& task = stage_program.tasks[entry.task];
    if (task.pass != part.pass) continue;
    if (task.pass == Pass::Decode && program.generation) {
      const std::int64_t step =
          earlier_runs[entry.task]++ / program.generation->decode_micro_batches;
      if (step >= part.first_step && step < part.end_step)
        selected.push_back(
            {&entry, 0, round_up(program.generation->input_len + step + 1, kCachedKeysMultiple)});
    } else if (!evaluates || task.phase <= last_needed) {
      selected.push_back({&entry});
    } else if (task.phase == Phase::Reduce) {
      selected.push_back({&entry, length(task.loops) - 1});  // the sum of the loss
    }
  }
  return selected;
}

/// The update takes each step's learning rate as an argument. Tasks that meet another stage are
/// left out too, since only the ranks of one stage launch their graphs together.
bool suits_graph(const Task& task, const Program& program, bool records_communication) {
  const bool stays_in_stage = program.stages == 1 || task.phase == Phase::Forward ||
                              task.phase == Phase::Backward || task.phase == Phase::WeightGradient;
  const bool trains = task.pass == Pass::Training && task.phase != Phase::Update && stays_in_stage;
  return (trains || task.decodes()) && std::ranges::all_of(task.loops, [&](const Loop& loop) {
           return std::ranges::all_of(loop.instructions, [&](const Instruction& instruction) {
             return suits_graph(instruction, records_communication);
           });
         });
}

}  // namespace tp_plan
