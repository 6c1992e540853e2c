#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "simulator/checks.hpp"

namespace tp_plan {
namespace {

bool within(std::int64_t value, std::int64_t end) { return value >= 0 && value < end; }

bool partitions(const Group& group, int ranks) {
  int outer_stride = ranks;
  for (const RankStride& axis : group.strides) {
    if (axis.size < 2 || axis.stride < 1 || outer_stride % (axis.size * axis.stride) != 0)
      return false;
    outer_stride = axis.stride;
  }
  return !group.strides.empty();
}

/// What is wrong with one access of an instruction, or an empty string.
std::string_view access_fault(const Access& access, const Loop& loop,
                              const StageProgram& stage_program, const Program& program) {
  const BufferRef& ref = access.ref;
  if (!within(ref.buffer, length(stage_program.buffers))) return "names no buffer";
  const std::int64_t end = ref.offset + (ref.shard_bytes * (ref.shards.size - 1)) + access.bytes;
  for (const int round : {0, loop.count - 1}) {
    const BufferCopy copy =
        stage_program.resolve(ref, loop.layer_at(round), program.micro_batches - 1);
    const Buffer& buffer = stage_program.buffers[copy.buffer];
    if (!within(copy.copy, length(buffer.offsets))) return "names a copy that its buffer lacks";
    if (ref.offset < 0 || end > buffer.bytes) return "reaches past the end of a buffer";
    if (ref.on_host != (buffer.region == Region::Host)) return "seeks a buffer in the wrong memory";
    if (buffer.region == Region::ActivationSlot &&
        (!within(buffer.activation_slot, length(stage_program.activation_slots)) ||
         length(stage_program.activation_slots[buffer.activation_slot].offsets) !=
             program.micro_batches))
      return "names a buffer that has no activation slot";
  }
  return {};
}

std::string_view communication_fault(const Action& action, const Program& program, int stage) {
  const int ranks = program.ranks();
  if (const auto* collective = std::get_if<Collective>(&action)) {
    const int on_host =
        (collective->source.on_host ? 1 : 0) + (collective->destination.on_host ? 1 : 0);
    if (collective->kind == CommKind::HostCopy)
      return on_host == 1 && collective->group.size() == 1 ? ""
                                                           : "does not join one device to its host";
    if (on_host > 0) return "names the host's memory";
    return partitions(collective->group, ranks)
               ? ""
               : "has a group of one rank, or of ranks outside the mesh";
  }
  const auto* transfer = std::get_if<Transfer>(&action);
  if (transfer == nullptr) return {};
  if (!transfer->send && !transfer->receive) return "neither sends nor receives";
  // A peer is a permutation within the stage plus a shift, so it is enough to check the peers of
  // the stage's first and last rank.
  const int first = stage * program.ranks_per_stage;
  const int last =
      ranks - 1 - ((length(program.stage_programs) - 1 - stage) * program.ranks_per_stage);
  for (const auto& message : {transfer->send, transfer->receive}) {
    if (message &&
        !(within(message->peer.of(first), ranks) && within(message->peer.of(last), ranks)))
      return "has a peer outside the mesh";
  }
  return {};
}

std::string_view instruction_fault(const Program& program, int stage, const Loop& loop,
                                   int position) {
  const Instruction& instruction = loop.instructions[position];
  if (!within(instruction.stream, kMaxStreams)) return "is on no stream";
  if (!std::ranges::all_of(instruction.waits,
                           [&](int awaited) { return within(awaited, position); })) {
    return "waits for an instruction that has not been issued";
  }
  for (const Access& access : accesses_of(instruction.action, program.mesh)) {
    const auto fault = access_fault(access, loop, program.stage_programs[stage], program);
    if (!fault.empty()) return fault;
  }
  return communication_fault(instruction.action, program, stage);
}

/// Whether each tie has a next entry, and each pair is a forward and a backward pass that do not
/// depend on each other.
bool has_sound_ties(const StageProgram& stage_program) {
  const std::vector<ScheduleEntry>& schedule = stage_program.schedule;
  for (int index = 0; index < length(schedule); ++index) {
    const ScheduleEntry& entry = schedule[index];
    if (entry.tie == Tie::None) continue;
    if (index + 1 == length(schedule)) return false;
    const ScheduleEntry& next = schedule[index + 1];
    const Task& own = stage_program.tasks[entry.task];
    const Task& other = stage_program.tasks[next.task];
    if (entry.tie == Tie::Beside &&
        (own.phase != Phase::Forward || other.phase != Phase::Backward ||
         (entry.micro_batch == next.micro_batch && own.chunk == other.chunk)))
      return false;
  }
  return true;
}

std::optional<Finding> check_stage(const Program& program, int stage) {
  const StageProgram& stage_program = program.stage_programs[stage];
  for (const ScheduleEntry& entry : stage_program.schedule) {
    if (!within(entry.task, length(stage_program.tasks)) ||
        !within(entry.micro_batch, program.micro_batches)) {
      return Finding{Check::Structure,
                     "the schedule names a task or micro-batch that does not exist"};
    }
  }
  if (!has_sound_ties(stage_program))
    return Finding{Check::Structure, "the schedule ties tasks that cannot run together"};
  for (const Task& task : stage_program.tasks) {
    for (const Loop& loop : task.loops) {
      for (int position = 0; position < length(loop.instructions); ++position) {
        const std::string_view fault = instruction_fault(program, stage, loop, position);
        if (fault.empty()) continue;
        return Finding{Check::Structure,
                       fmt::format("{} of {} {}", action_name(loop.instructions[position].action),
                                   loop.instructions[position].label, fault)};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> check_structure(const Program& program) {
  for (int stage = 0; stage < length(program.stage_programs); ++stage) {
    if (auto finding = check_stage(program, stage)) return finding;
  }
  return std::nullopt;
}

}  // namespace tp_plan
