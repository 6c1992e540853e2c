#include "planner/lowering/passes/assign_streams.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/arithmetic.hpp"

namespace tp_plan {

void assign_streams(Loop& loop, const Mesh& mesh, bool overlaps) {
  struct InFlight {
    int position;
    std::vector<Access> accesses;
  };
  std::array<std::vector<InFlight>, kMaxStreams> streams;
  int last_compute = -1;
  for (int index = 0; index < length(loop.instructions); ++index) {
    Instruction& instruction = loop.instructions[index];
    if (!overlaps) {
      instruction.stream = kComputeStream;
      continue;
    }
    if (instruction.communicates()) {
      instruction.stream = std::max(instruction.stream, kCommStream);
      if (last_compute >= 0) instruction.waits = {last_compute};
      streams[instruction.stream].push_back({index, accesses_of(instruction.action, mesh)});
      continue;
    }
    last_compute = index;
    if (std::ranges::all_of(streams, std::ranges::empty)) continue;
    const std::vector<Access> accesses = accesses_of(instruction.action, mesh);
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
