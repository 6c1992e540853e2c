#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cost/frameworks/target.hpp"
#include "simulator/liveness.hpp"
#include "simulator/memory.hpp"

namespace tp_plan {

/// Live bytes over one training step.
class MemoryCurve {
 public:
  MemoryCurve(const StageProgram& stage_program, const TaskRanges& ranges);

  /// The live bytes during one instruction of a schedule entry. `position` counts instructions with
  /// loops unrolled.
  [[nodiscard]] std::int64_t live_bytes(int entry, std::int64_t position) const;
  /// The peak within a part of a schedule entry. `from` and `to` are fractions of its instructions,
  /// so 0 and 1 cover the whole entry.
  [[nodiscard]] std::int64_t most_bytes(int entry, double from, double to) const;
  [[nodiscard]] const BytesByKind& peak() const { return peak_; }

 private:
  /// The highest growth within a task or a pair of them, and the position of each lane then.
  struct Peak {
    std::int64_t bytes = 0;
    std::array<std::int64_t, 2> positions{-1, -1};
  };

  /// Adds a row for each of two tasks that run side by side. Returns the first.
  int add_pair(const StageProgram& stage_program, std::array<int, 2> tasks);

  // There is a row for each task, and then two for each pair.
  std::vector<std::vector<std::int64_t>> growth_;  // since the start of the task or the pair
  std::vector<Peak> peaks_;
  std::vector<int> rows_;  // by entry
  std::vector<std::int64_t> at_entry_;
  BytesByKind peak_{};
};

StageMemory stage_memory(const StageProgram& stage_program, const TaskRanges& ranges,
                         Platform platform);

}  // namespace tp_plan
