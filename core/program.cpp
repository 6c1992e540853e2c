#include "core/program.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"

namespace tp_plan {

BufferCopy Role::resolve(BufferRef ref, int layer, int micro_batch) const {
  const Buffer& buffer = buffers[ref.buffer];
  if (buffer.indexing == Indexing::None) return {ref.buffer, 0};
  if (buffer.indexing == Indexing::MicroBatch) return {ref.buffer, micro_batch};
  const int copy = layer + ref.layer_shift;
  if (copy == buffer.copies && buffer.continues_in >= 0) return {buffer.continues_in, 0};
  return {ref.buffer, copy};
}

std::int64_t Role::address(BufferCopy copy, int micro_batch) const {
  const Buffer& buffer = buffers[copy.buffer];
  const std::int64_t offset = buffer.offsets[copy.copy];
  if (buffer.region == Region::Persistent) return offset;
  return persistent_bytes + offset +
         (buffer.region == Region::Frame ? frames[buffer.frame].offsets[micro_batch]
                                         : frames_bytes);
}

const Body& Role::body(Phase phase) const {
  const auto found = std::ranges::find(bodies, phase, &Body::phase);
  ensure(found != bodies.end(), "the role has the phase");
  return *found;
}

std::vector<CountedStep> counted_steps(const Role& role) {
  std::vector<std::int64_t> runs(role.bodies.size());
  for (const ScheduleEntry& entry : role.schedule) ++runs[entry.body];
  std::vector<CountedStep> steps;
  for (int body = 0; body < length(role.bodies); ++body) {
    for (const Loop& loop : role.bodies[body].loops) {
      for (const Step& step : loop.steps)
        steps.push_back({&step, runs[body] * loop.count, &role.bodies[body]});
    }
  }
  return steps;
}

std::int64_t issued_steps(const Role& role) {
  std::int64_t steps = 0;
  for (const CountedStep& counted : counted_steps(role)) steps += counted.calls;
  return steps;
}

std::set<Group> collective_groups(const Program& program) {
  std::set<Group> groups = program.spare_groups;
  for (const Role& role : program.roles) {
    for (const CountedStep& counted : counted_steps(role)) {
      if (const auto* collective = std::get_if<Collective>(&counted.step->action))
        groups.insert(collective->group);
    }
  }
  return groups;
}

}  // namespace tp_plan
