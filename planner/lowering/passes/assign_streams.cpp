#include "planner/lowering/passes/assign_streams.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/arithmetic.hpp"

namespace tp_plan {
namespace {

/// A conflict depends on an operand's size only if its buffer is cut into the ranks' parts.
void list_accesses(const Action& action, const Mesh& mesh, std::vector<Access>& accesses) {
  accesses.clear();
  for_each_access(
      action,
      [&](const Operand& operand) -> std::int64_t {
        if (operand.ref.shard_bytes == 0) return 1;
        return largest_shard_bytes(operand.layout, mesh) * (operand.later_half_below ? 2 : 1);
      },
      [&](const Access& access) { accesses.push_back(access); });
}

}  // namespace

void assign_streams(Loop& loop, const Mesh& mesh, bool overlaps) {
  struct InFlight {
    int position;
    std::vector<Access> accesses;
  };
  std::array<std::vector<InFlight>, kMaxStreams> streams;
  std::vector<Access> accesses;
  int last_compute = -1;
  for (int index = 0; index < length(loop.instructions); ++index) {
    Instruction& instruction = loop.instructions[index];
    if (!overlaps) {
      instruction.stream = kComputeStream;
      continue;
    }
    if (instruction.communicates() || !std::ranges::all_of(streams, std::ranges::empty))
      list_accesses(instruction.action, mesh, accesses);
    if (instruction.communicates()) {
      instruction.stream = std::max(instruction.stream, kCommStream);
      if (last_compute >= 0) instruction.waits = {last_compute};
      streams[instruction.stream].push_back({index, accesses});
      continue;
    }
    last_compute = index;
    for (std::vector<InFlight>& in_flight : streams) {
      const auto awaited = std::ranges::find_if(
          in_flight | std::views::reverse,
          [&](const InFlight& other) { return conflict(other.accesses, accesses); });
      if (awaited == in_flight.rend()) continue;
      instruction.waits.push_back(awaited->position);
      in_flight.erase(in_flight.begin(), awaited.base());
    }
  }
}

}  // namespace tp_plan
