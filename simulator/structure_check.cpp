#include <fmt/format.h>

#include <algorithm>

#include "core/arithmetic.hpp"
#include "simulator/checks.hpp"

namespace tp_plan {
namespace {

bool within(std::int64_t value, std::int64_t end) { return value >= 0 && value < end; }

bool partitions(const Group& group, int ranks) {
  int outer_stride = ranks;
  for (const RankStride& step : group.strides) {
    if (step.size < 2 || step.stride < 1 || outer_stride % (step.size * step.stride) != 0)
      return false;
    outer_stride = step.stride;
  }
  return !group.strides.empty();
}

/// What is wrong with a step, or nothing.
std::string_view access_fault(const Access& access, const Loop& loop, const Role& role,
                              const Program& program) {
  const BufferRef& ref = access.ref;
  if (!within(ref.buffer, length(role.buffers))) return "names no buffer";
  const std::int64_t end = ref.offset + (ref.shard_bytes * (ref.shards.size - 1)) + access.bytes;
  for (const int round : {0, loop.count - 1}) {
    const BufferCopy copy = role.resolve(ref, loop.layer_at(round), program.micro_batches - 1);
    const Buffer& buffer = role.buffers[copy.buffer];
    if (!within(copy.copy, length(buffer.offsets))) return "names a copy that its buffer lacks";
    if (ref.offset < 0 || end > buffer.bytes) return "reaches past the end of a buffer";
    if (buffer.region == Region::Frame &&
        (!within(buffer.frame, length(role.frames)) ||
         length(role.frames[buffer.frame].offsets) != program.micro_batches))
      return "names a buffer that has no frame";
  }
  return {};
}

std::string_view communication_fault(const Action& action, const Program& program, int role) {
  const int ranks = program.ranks();
  if (const auto* collective = std::get_if<Collective>(&action)) {
    return partitions(collective->group, ranks)
               ? ""
               : "has a group of one rank, or of ranks outside the mesh";
  }
  const auto* transfer = std::get_if<Transfer>(&action);
  if (transfer == nullptr) return {};
  if (!transfer->send && !transfer->receive) return "neither sends nor receives";
  // A peer is a shift of a permutation within the role, so its first and last rank bound the rest.
  const int first = role * program.ranks_per_role;
  const int last = ranks - 1 - ((length(program.roles) - 1 - role) * program.ranks_per_role);
  for (const auto& message : {transfer->send, transfer->receive}) {
    if (message &&
        !(within(message->peer.of(first), ranks) && within(message->peer.of(last), ranks)))
      return "has a peer outside the mesh";
  }
  return {};
}

std::string_view step_fault(const Program& program, int role_index, const Loop& loop,
                            int position) {
  const Step& step = loop.steps[position];
  if (!within(step.stream, kMaxStreams)) return "is on no stream";
  if (!std::ranges::all_of(step.waits, [&](int awaited) { return within(awaited, position); })) {
    return "waits for a step that has not been issued";
  }
  for (const Access& access : accesses_of(step.action, program.mesh)) {
    const auto fault = access_fault(access, loop, program.roles[role_index], program);
    if (!fault.empty()) return fault;
  }
  return communication_fault(step.action, program, role_index);
}

std::optional<Finding> check_role(const Program& program, int role_index) {
  const Role& role = program.roles[role_index];
  for (const ScheduleEntry& entry : role.schedule) {
    if (!within(entry.body, length(role.bodies)) ||
        !within(entry.micro_batch, program.micro_batches)) {
      return Finding{Check::Structure,
                     "the schedule names a body or micro-batch that does not exist"};
    }
  }
  for (const Body& body : role.bodies) {
    for (const Loop& loop : body.loops) {
      for (int step = 0; step < length(loop.steps); ++step) {
        const std::string_view fault = step_fault(program, role_index, loop, step);
        if (fault.empty()) continue;
        return Finding{Check::Structure,
                       fmt::format("{} of {} {}", action_name(loop.steps[step].action),
                                   loop.steps[step].label, fault)};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> check_structure(const Program& program) {
  for (int role = 0; role < length(program.roles); ++role) {
    if (auto finding = check_role(program, role)) return finding;
  }
  return std::nullopt;
}

}  // namespace tp_plan
