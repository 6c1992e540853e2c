#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "core/arithmetic.hpp"
#include "simulator/checks.hpp"
#include "simulator/liveness.hpp"

namespace tp_plan {
namespace {

std::optional<Finding> check_races(const Loop& loop, const Mesh& mesh) {
  for (const auto& [earlier, later] : concurrent_instructions(loop)) {
    const Instruction& first = loop.instructions[earlier];
    const Instruction& second = loop.instructions[later];
    if (conflict(first.action, second.action, mesh)) {
      return Finding{
          Check::Race,
          fmt::format("{} of {} and {} of {} share a buffer on two streams, with no event between",
                      action_name(first.action), first.label, action_name(second.action),
                      second.label)};
    }
  }
  return std::nullopt;
}

/// A task may read only what it wrote, or what another task left for its micro-batch.
std::optional<Finding> check_written(const StageProgram& stage_program, const TaskRanges& ranges,
                                     int micro_batches) {
  CopyTable<int> writers(stage_program, -1);  // the first task that writes each
  for (int task = length(ranges) - 1; task >= 0; --task) {
    for (const LiveRange& range : ranges[task]) {
      if (!range.read_first &&
          stage_program.buffers[range.copy.buffer].region == Region::ActivationSlot)
        writers[range.copy] = task;
    }
  }
  std::vector<std::set<int>> needs(ranges.size());
  for (int task = 0; task < length(ranges); ++task) {
    for (const LiveRange& range : ranges[task]) {
      if (!range.read_first) continue;
      const int writer = writers[range.copy];
      if (writer < 0) {
        return Finding{Check::Unwritten,
                       fmt::format("{} of {} reads {} before anything writes it",
                                   action_name(range.first_instruction->action),
                                   range.first_instruction->label,
                                   stage_program.buffers[range.copy.buffer].name)};
      }
      needs[task].insert(writer);
    }
  }
  std::vector<std::vector<bool>> has_run(ranges.size(), std::vector<bool>(micro_batches));
  for (const ScheduleEntry& entry : stage_program.schedule) {
    for (const int task : needs[entry.task]) {
      if (has_run[task][entry.micro_batch]) continue;
      return Finding{Check::Unwritten,
                     fmt::format("{} of micro-batch {} comes before its {}",
                                 name_of(stage_program.tasks[entry.task].phase), entry.micro_batch,
                                 name_of(stage_program.tasks[task].phase))};
    }
    has_run[entry.task][entry.micro_batch] = true;
  }
  return std::nullopt;
}

/// Tracks which buffer occupies which addresses of one region over time.
class Occupancy {
 public:
  explicit Occupancy(std::int64_t region_bytes) : region_bytes_(region_bytes) {}

  /// Claims must come in order of their `first` time.
  std::optional<Finding> claim(std::string_view name, std::int64_t start, std::int64_t bytes,
                               std::int64_t first = 0,
                               std::int64_t end = std::numeric_limits<std::int64_t>::max()) {
    const std::int64_t stop = start + bytes;
    if (start < 0 || stop > region_bytes_) {
      return Finding{Check::Arena, fmt::format("{} lies outside its part of the arena", name)};
    }
    auto other = tenants_.upper_bound(start);
    while (other != tenants_.end() && other->second.start < stop) {
      if (other->second.end > first) {
        return Finding{Check::Arena, fmt::format("{} overlays {}, which is still in use", name,
                                                 other->second.name)};
      }
      if (other->first == stop) {  // the usual case: a long schedule reuses the same addresses
        other->second = {start, end, name};
        return std::nullopt;
      }
      other = tenants_.erase(other);
    }
    tenants_.insert_or_assign(other, stop, Tenant{start, end, name});
    return std::nullopt;
  }

 private:
  struct Tenant {
    std::int64_t start;
    std::int64_t end;
    std::string_view name;
  };

  std::int64_t region_bytes_;
  std::map<std::int64_t, Tenant> tenants_;  // by the address just past each
};

std::optional<Finding> check_lasting_buffers(const StageProgram& stage_program) {
  Occupancy persistent(stage_program.persistent_bytes);
  Occupancy host(stage_program.host_bytes);
  std::vector<Occupancy> activation_slots;
  activation_slots.reserve(stage_program.activation_slots.size());
  for (const ActivationSlot& activation_slot : stage_program.activation_slots)
    activation_slots.emplace_back(activation_slot.bytes);
  for (const Buffer& buffer : stage_program.buffers) {
    if (buffer.region == Region::Scratch) continue;
    Occupancy& lasting = buffer.region == Region::Host ? host : persistent;
    Occupancy& region = buffer.region == Region::ActivationSlot
                            ? activation_slots.at(buffer.activation_slot)
                            : lasting;
    for (const std::int64_t offset : buffer.offsets) {
      if (auto finding = region.claim(buffer.name, offset, buffer.bytes)) return finding;
    }
  }
  return std::nullopt;
}

std::optional<Finding> check_arena(const StageProgram& stage_program, const TaskRanges& ranges,
                                   int micro_batches) {
  if (auto finding = check_lasting_buffers(stage_program)) return finding;
  // The tasks that really use each slot, whatever the slot lists.
  std::vector<std::vector<int>> users(stage_program.activation_slots.size());
  for (int task = 0; task < length(ranges); ++task) {
    Occupancy scratch(stage_program.scratch_bytes);
    for (const LiveRange& range : ranges[task]) {
      const Buffer& buffer = stage_program.buffers[range.copy.buffer];
      if (buffer.region == Region::ActivationSlot) {
        std::vector<int>& tasks = users[buffer.activation_slot];
        if (tasks.empty() || tasks.back() != task) tasks.push_back(task);
      } else if (auto finding = scratch.claim(buffer.name, buffer.offsets[range.copy.copy],
                                              buffer.bytes, range.first, range.end)) {
        return finding;
      }
    }
  }
  Occupancy region(stage_program.activation_slots_bytes);
  for (const SlotLife& life : slot_lives(stage_program.schedule, users, micro_batches)) {
    const ActivationSlot& activation_slot = stage_program.activation_slots[life.activation_slot];
    if (auto finding = region.claim("a micro-batch's activation slot",
                                    activation_slot.offsets[life.micro_batch],
                                    activation_slot.bytes, life.first, life.end))
      return finding;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> check_buffers(const StageProgram& stage_program, const TaskRanges& ranges,
                                     const Program& program) {
  for (const Task& task : stage_program.tasks) {
    for (const Loop& loop : task.loops) {
      if (auto finding = check_races(loop, program.mesh)) return finding;
    }
  }
  if (auto finding = check_written(stage_program, ranges, program.micro_batches)) return finding;
  return check_arena(stage_program, ranges, program.micro_batches);
}

}  // namespace tp_plan
