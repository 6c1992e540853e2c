#include "planner/lowering/passes/assign_streams.hpp"

#include <algorithm>
#include <array>
#include <ranges>

#include "core/arithmetic.hpp"

namespace tp_plan {

void assign_streams(Loop& loop, const Mesh& mesh, bool overlaps) {
  std::array<std::vector<int>, kMaxStreams> streams;  // the positions of what is in flight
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
      streams[instruction.stream].push_back(index);
      continue;
    }
    last_compute = index;
    for (std::vector<int>& in_flight : streams) {
      const auto awaited = std::ranges::find_if(in_flight | std::views::reverse, [&](int other) {
        return conflict(loop.instructions[other].action, instruction.action, mesh);
      });
      if (awaited == in_flight.rend()) continue;
      instruction.waits.push_back(*awaited);
      in_flight.erase(in_flight.begin(), awaited.base());
    }
  }
}

}  // namespace tp_plan
