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
  const std::vector<std::pair<int, int>> concurrent = concurrent_steps(loop);
  if (concurrent.empty()) return std::nullopt;
  std::vector<std::vector<Access>> accesses;
  accesses.reserve(loop.steps.size());
  for (const Step& step : loop.steps) accesses.push_back(accesses_of(step.action, mesh));
  for (const auto& [earlier, later] : concurrent) {
    const Step& first = loop.steps[earlier];
    const Step& second = loop.steps[later];
    if (conflict(accesses[earlier], accesses[later])) {
      return Finding{
          Check::Race,
          fmt::format("{} of {} and {} of {} share a buffer on two streams, with no event between",
                      action_name(first.action), first.label, action_name(second.action),
                      second.label)};
    }
  }
  return std::nullopt;
}

/// A body may read only what it wrote, or what another body left for its micro-batch.
std::optional<Finding> check_written(const Role& role, const BodyRanges& ranges,
                                     int micro_batches) {
  std::vector<std::vector<int>> writers(role.buffers.size());  // the first body, for each copy
  const auto writer_of = [&](BufferCopy copy) -> int& {
    writers[copy.buffer].resize(role.buffers[copy.buffer].copies, -1);
    return writers[copy.buffer][copy.copy];
  };
  for (int body = length(ranges) - 1; body >= 0; --body) {
    for (const LiveRange& range : ranges[body]) {
      if (!range.read_first && role.buffers[range.copy.buffer].region == Region::Frame)
        writer_of(range.copy) = body;
    }
  }
  std::vector<std::set<int>> needs(ranges.size());
  for (int body = 0; body < length(ranges); ++body) {
    for (const LiveRange& range : ranges[body]) {
      if (!range.read_first) continue;
      const int writer = writer_of(range.copy);
      if (writer < 0) {
        return Finding{Check::Unwritten,
                       fmt::format("{} of {} reads {} before anything writes it",
                                   action_name(range.first_step->action), range.first_step->label,
                                   role.buffers[range.copy.buffer].name)};
      }
      needs[body].insert(writer);
    }
  }
  std::vector<std::vector<bool>> has_run(ranges.size(), std::vector<bool>(micro_batches));
  for (const ScheduleEntry& entry : role.schedule) {
    for (const int body : needs[entry.body]) {
      if (has_run[body][entry.micro_batch]) continue;
      return Finding{Check::Unwritten,
                     fmt::format("{} of micro-batch {} comes before its {}",
                                 name_of(role.bodies[entry.body].phase), entry.micro_batch,
                                 name_of(role.bodies[body].phase))};
    }
    has_run[entry.body][entry.micro_batch] = true;
  }
  return std::nullopt;
}

/// What lies where in one region, as time goes by.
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
      if (other->first == stop) {  // the usual case: a long schedule hands the same places on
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

std::optional<Finding> check_lasting_buffers(const Role& role) {
  Occupancy persistent(role.persistent_bytes);
  std::vector<Occupancy> frames;
  frames.reserve(role.frames.size());
  for (const Frame& frame : role.frames) frames.emplace_back(frame.bytes);
  for (const Buffer& buffer : role.buffers) {
    if (buffer.region == Region::Scratch) continue;
    Occupancy& region = buffer.region == Region::Frame ? frames.at(buffer.frame) : persistent;
    for (const std::int64_t offset : buffer.offsets) {
      if (auto finding = region.claim(buffer.name, offset, buffer.bytes)) return finding;
    }
  }
  return std::nullopt;
}

std::optional<Finding> check_arena(const Role& role, const BodyRanges& ranges, int micro_batches) {
  if (auto finding = check_lasting_buffers(role)) return finding;
  std::vector<std::vector<int>> users(role.frames.size());  // as they are, not as frames list them
  for (int body = 0; body < length(ranges); ++body) {
    Occupancy scratch(role.scratch_bytes);
    for (const LiveRange& range : ranges[body]) {
      const Buffer& buffer = role.buffers[range.copy.buffer];
      if (buffer.region == Region::Frame) {
        std::vector<int>& bodies = users[buffer.frame];
        if (bodies.empty() || bodies.back() != body) bodies.push_back(body);
      } else if (auto finding = scratch.claim(buffer.name, buffer.offsets[range.copy.copy],
                                              buffer.bytes, range.first, range.end)) {
        return finding;
      }
    }
  }
  Occupancy region(role.frames_bytes);
  for (const FrameLife& life : frame_lives(role.schedule, users, micro_batches)) {
    const Frame& frame = role.frames[life.frame];
    if (auto finding = region.claim("a micro-batch's frame", frame.offsets[life.micro_batch],
                                    frame.bytes, life.first, life.end))
      return finding;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> check_buffers(const Role& role, const BodyRanges& ranges,
                                     const Program& program) {
  for (const Body& body : role.bodies) {
    for (const Loop& loop : body.loops) {
      if (auto finding = check_races(loop, program.mesh)) return finding;
    }
  }
  if (auto finding = check_written(role, ranges, program.micro_batches)) return finding;
  return check_arena(role, ranges, program.micro_batches);
}

}  // namespace tp_plan
