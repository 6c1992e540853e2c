#include "program/program.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {

std::int64_t StageProgram::address(BufferCopy copy, int micro_batch) const {
  const Buffer& buffer = buffers[copy.buffer];
  const std::int64_t offset = buffer.offsets[copy.copy];
  if (is_lasting(buffer.region)) return offset;
  return persistent_bytes + offset +
         (buffer.region == Region::ActivationSlot
              ? activation_slots[buffer.activation_slot].offsets[micro_batch]
              : activation_slots_bytes);
}

const Task& StageProgram::task(Phase phase) const {
  const auto found = std::ranges::find(tasks, phase, &Task::phase);
  ensure(found != tasks.end(), "the stage has the phase");
  return *found;
}

std::vector<CountedInstruction> counted_instructions(const StageProgram& stage_program) {
  std::vector<std::int64_t> runs(stage_program.tasks.size());
  for (const ScheduleEntry& entry : stage_program.schedule) ++runs[entry.task];
  std::vector<CountedInstruction> instructions;
  for (int task = 0; task < length(stage_program.tasks); ++task) {
    for (const Loop& loop : stage_program.tasks[task].loops) {
      for (const Instruction& instruction : loop.instructions)
        instructions.push_back({&instruction, runs[task] * loop.count, &stage_program.tasks[task]});
    }
  }
  return instructions;
}

std::set<Group> collective_groups(const Program& program) {
  std::set<Group> groups = program.spare_groups;
  for (const StageProgram& stage_program : program.stage_programs) {
    for (const CountedInstruction& counted : counted_instructions(stage_program)) {
      const auto* collective = std::get_if<Collective>(&counted.instruction->action);
      if (collective != nullptr && collective->kind != CommKind::HostCopy)
        groups.insert(collective->group);
    }
  }
  return groups;
}

}  // namespace tp_plan
